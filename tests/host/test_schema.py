"""`rdmaproxy schema`, and every number in it against the kernel's own headers and source."""

import functools
import json
import re

import pytest

from harness import prepared, run, unavailable

HEADERS = """ib_user_verbs.h ib_user_ioctl_cmds.h ib_user_ioctl_verbs.h rdma_user_ioctl_cmds.h mlx5-abi.h
    mlx5_user_ioctl_cmds.h mlx5_user_ioctl_verbs.h efa-abi.h irdma-abi.h bnxt_re-abi.h rdma_user_rxe.h
    siw-abi.h rdma_user_cm.h""".split()
EXTENDED = 1 << 31

# No package has headers with these yet. The tests on the emulated EFA send them from the real library.
UNPACKAGED = re.compile("COMP_CNTR|MLX5_OBJ_TYPE_RESERVED_QPN")

ACCESS = "((IB_UVERBS_ACCESS_FLUSH_PERSISTENT << 1) - 1 | IB_UVERBS_ACCESS_OPTIONAL_RANGE)"
QP_TYPES = [f"IB_UVERBS_QPT_{name}" for name in "RC UC UD RAW_PACKET XRC_INI XRC_TGT DRIVER".split()]

# What the values in a rule stand for, by the end of the field's name and the rule's outcome. Numbers are
# those that no uapi header names.
RULE_VALUES = {
    (r"(?<!MLX5_IB_ATTR_REG_DMABUF_MR_)(access_flags|ACCESS_FLAGS)", "EINVAL"): [f"~(__u64){ACCESS}"],
    ("access_flags|ACCESS_FLAGS", "on_demand_paging"): ["IB_UVERBS_ACCESS_ON_DEMAND"],
    ("UMEM_REG_ACCESS", "EINVAL"): [f"~(__u64){ACCESS} | IB_UVERBS_ACCESS_ON_DEMAND"],
    ("qp_type|QP_TYPE", "EINVAL"): QP_TYPES,
    ("qp_type|QP_TYPE", "raw_packet"): ["IB_UVERBS_QPT_RAW_PACKET"],
    ("create_flags", "raw_packet"): ["1 << 10"],
    ("qkey", "delegate"): ["1ULL << 31"],
    ("rereg_mr.flags", "EOPNOTSUPP"): ["~7ULL"],
    ("buffer_desc.type", "EINVAL"): ["IB_UVERBS_BUFFER_TYPE_DMABUF", "IB_UVERBS_BUFFER_TYPE_VA"],
    ("buffer_desc.type", "dma_buf"): ["IB_UVERBS_BUFFER_TYPE_DMABUF"],
    (r"buffer_desc.\w*flags|(efa_\w+|req_v2).comp_mask|VAR_OBJ_ALLOC_FLAGS", "EOPNOTSUPP"): ["~0ULL"],
    ("req_v2.flags", "EOPNOTSUPP"): ["~(__u64)MLX5_IB_ALLOC_UCTX_DEVX"],
    ("req_v2.flags", "devx"): ["MLX5_IB_ALLOC_UCTX_DEVX"],
    ("mlx5_ib_create_cq.flags", "EOPNOTSUPP"): ["~(__u64)((MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS << 1) - 1)"],
    ("mlx5_ib_modify_qp.comp_mask", "EOPNOTSUPP"): ["~(__u64)MLX5_IB_MODIFY_QP_OOO_DP"],
    ("DMABUF_MR_ACCESS_FLAGS", "EOPNOTSUPP"): ["~(__u64)MLX5_IB_UAPI_REG_DMABUF_ACCESS_DATA_DIRECT"],
    ("DMABUF_MR_ACCESS_FLAGS", "data_direct"): ["MLX5_IB_UAPI_REG_DMABUF_ACCESS_DATA_DIRECT"],
    ("DM_REQ_TYPE", "flow_steering"): ["MLX5_IB_UAPI_DM_TYPE_MEMIC"],
    ("reg_type", "EINVAL"): [f"IRDMA_MEMREG_TYPE_{name}" for name in ("MEM", "QP", "CQ", "SRQ")],
}


@functools.cache
def schema():
    return json.loads(run("rdmaproxy", "schema", "--json").stdout)


def operations():
    return [operation for driver in schema()["drivers"] for operation in driver["operations"]]


def kernel_source():
    source = prepared("kernel-headers") / "source"
    if not source.is_dir():
        unavailable("this distribution has no linux-source-6.12")
    return source


def rule_claims(name, rules):
    for rule in (rule for rule in rules if rule["values"]):
        outcome = rule.get("needs") or rule.get("refuse") or rule["runs_in"]
        (meanings,) = (
            values
            for (pattern, then), values in RULE_VALUES.items()
            if then == outcome and re.search(f"({pattern})$", name)
        )
        for meaning, value in zip(meanings, rule["values"], strict=True):
            yield f"({meaning}) == {value}ULL"


def payload_claims(payload, newest):
    struct = f"struct {payload['struct']}"
    # Structs grow, so an older one has only to be accepted.
    yield f"sizeof({struct}) {'==' if newest else '<='} {payload['size']}"
    yield f"sizeof({struct}) >= {payload['min']}"
    for field in payload["fields"]:
        yield f"offsetof({struct}, {field['name']}) == {field['offset']}"
        yield f"sizeof((({struct} *)0)->{field['name']}) == {field['size']}"
        yield from rule_claims(f"{payload['struct']}.{field['name']}", field["rules"])


def uapi_claims(newest):
    for driver in schema()["drivers"]:
        yield f"RDMA_DRIVER_{driver['name'].upper()} == {driver['id']}"
    for command in schema()["rdma_cm"]:
        yield f"{command['name']} == {command['id']}"
    for operation in operations():
        assert bool(operation["id"] & EXTENDED) == ("_EX_CMD_" in operation["name"])
        yield f"{operation['name']} == {operation['id'] & ~EXTENDED}"
        yield f"{operation['object']['name']} == {operation['object']['id']}"
        for attribute in operation["attributes"]:
            yield f"{attribute['name']} == {attribute['id']}"
            yield from rule_claims(attribute["name"], attribute["rules"])
            if attribute["payload"]["struct"]:
                yield from payload_claims(attribute["payload"], newest)


def judge(tmp_path, prelude, claims, *flags):
    """Has the C compiler sort the claims. Gives the false ones, and those that name something unknown."""
    claims = sorted(set(claims))
    # A function each, since gcc reports an unknown name once for each.
    lines = (f'void f{n}(void) {{ _Static_assert({claim}, ""); }}' for n, claim in enumerate(claims))
    source = tmp_path / "claims.c"
    source.write_text("\n".join(["#include <stddef.h>", prelude, '#line 1 "claims"', *lines, ""]))
    options = ["-fsyntax-only", "-w", "-ftrack-macro-expansion=0", "-fno-diagnostics-show-caret"]
    errors = run("gcc", *options, *flags, source, check=False, env={"LC_ALL": "C"}).stderr
    false, unknown = set(), set()
    for place, line, message in re.findall(r"^(\S+?):(\d+):\d+: (?:fatal )?error: (.*)", errors, re.M):
        assert place == "claims", errors
        (false if "static assertion failed" in message else unknown).add(claims[int(line) - 1])
    print(f"{len(claims)} claims, {len(unknown)} of them about names that these headers lack")
    return false - unknown, unknown


def judge_uapi(tmp_path, claims, *flags):
    prelude = "\n".join(f"#include <rdma/{header}>" for header in HEADERS)
    return judge(tmp_path, "#include <sys/socket.h>\n" + prelude, claims, *flags)


@pytest.mark.needs("kernel-headers")
def test_every_number_is_that_of_the_newest_headers(tmp_path):
    false, unknown = judge_uapi(tmp_path, uapi_claims(True), "-I", prepared("kernel-headers") / "newest")
    assert false == set()
    assert [claim for claim in unknown if not UNPACKAGED.search(claim)] == []


def test_nothing_contradicts_this_machines_headers(tmp_path):
    claims = set(uapi_claims(False))
    false, unknown = judge_uapi(tmp_path, claims)
    assert false == set()
    assert len(unknown) < len(claims) / 4


def test_a_wrong_or_unknown_claim_is_noticed(tmp_path):
    claims = ["UVERBS_OBJECT_PD == 1", "UVERBS_OBJECT_PD == 2", "offsetof(struct ib_uverbs_reg_mr, x) == 0"]
    assert judge_uapi(tmp_path, claims) == ({claims[1]}, {claims[2]})


@pytest.mark.needs("kernel-headers")
def test_firmware_opcodes_and_fields_are_those_of_the_kernel(tmp_path):
    interface = (kernel_source() / "include/linux/mlx5/mlx5_ifc.h").read_text()
    # Its structs have a byte for each bit.
    prelude = "typedef unsigned char u8;\n#define BIT_ULL(n) (1ULL << (n))\n#define BIT(n) (1UL << (n))\n"
    prelude += "#define DECLARE_FLEX_ARRAY(type, name) type name[0]\n" + interface
    claims = []
    for rule in (rule for driver in schema()["drivers"] for rule in driver["firmware"]):
        field = rule["field"]
        struct = f"struct {field['struct']}"
        claims.append(f"offsetof({struct}, {field['name']}) == {field['bit_offset']}")
        claims.append(f"sizeof((({struct} *)0)->{field['name']}) == {field['bits']}")
        values = rule["opcodes"] + [value for allowed in rule["allowed"] for value in allowed["values"]]
        claims += [f"{value['name']} == {value['value']}" for value in values if value["name"]]
        for opcode in rule["opcodes"] if field["name"] == "other_vport" else []:
            name = opcode["name"].removeprefix("MLX5_CMD_OP_").lower()
            member = "other_function" if name == "query_hca_cap" else "other_vport"
            claims.append(f"offsetof(struct mlx5_ifc_{name}_in_bits, {member}) == {field['bit_offset']}")
    false, unknown = judge(tmp_path, prelude, claims, "-I", kernel_source() / "include/linux/mlx5")
    assert len(claims) > 100 and false == set()
    assert [claim for claim in unknown if not UNPACKAGED.search(claim)] == []


def declarations():
    """For each method of the kernel, by attribute name: the macro that declares it, and its arguments."""
    methods = {}
    for path in (kernel_source() / "drivers/infiniband").glob("**/*.c"):
        text = re.sub(r"/\*.*?\*/|\s", "", path.read_text(errors="replace"), flags=re.S)
        pattern = r"(?:DECLARE_UVERBS_NAMED_METHOD\w*\(|ADD_UVERBS_ATTRIBUTES_SIMPLE\(\w+,\w+,)(\w+)(.*?);"
        for method, body in re.findall(pattern, text):
            parts = re.split(r",UVERBS_ATTR_(IDR|IDRS_ARR|FD|RAW_FD|PTR_IN|PTR_OUT|\w+_IN|UHW)\(", body)
            for macro, arguments in zip(parts[1::2], parts[2::2], strict=True):
                methods.setdefault(method, {})[arguments.split(",")[0]] = macro, arguments
    return methods


@pytest.mark.needs("kernel-headers")
def test_kinds_lengths_and_mandatory_flags_are_as_the_kernel_declares_them():
    """An output that is required here but not there would leave a slot that the tenant can swap."""
    kernel, compared = declarations(), set()
    for operation in operations():
        for attribute in operation["attributes"]:
            name, payload = attribute["name"], attribute["payload"]
            # The kernel declares two methods with another's names for the same numbers.
            alias = name.replace("OBJ_QUERY_ASYNC_HANDLE", "OBJ_QUERY_HANDLE").replace(
                "ASYNC_CMD_IN", "CMD_IN"
            )
            alias = alias.replace("MLX5_IB_ATTR_DESTROY_FLOW", "MLX5_IB_ATTR_CREATE_FLOW")
            if alias not in kernel.get(operation["name"], {}):
                continue
            compared.add(name)
            macro, arguments = kernel[operation["name"]][alias]
            kind = {"PTR_OUT": "output", "ENUM_IN": "choice"}.get(macro, "input")
            if macro in ("IDR", "FD", "RAW_FD"):
                kind = "new_word" if "ACCESS_NEW" in arguments else "word"
                assert attribute["role"].endswith("descriptor") == (macro != "IDR"), name
            assert attribute["kind"] == ("output" if name.endswith("ANCHOR_FT_ID") else kind), name
            assert attribute["required"] == ("UA_MANDATORY" in arguments), name
            is_subject = "ACCESS_DESTROY" in arguments or name.endswith("QUERY_MR_HANDLE")
            assert (attribute["role"] == "subject") == is_subject, name
            lengths = {"CONST_IN": (8, 8), "FLAGS_IN": (4, 8)}.get(macro)
            if bits := re.search(r"UVERBS_ATTR_TYPE\(u(\d+)\)", arguments):
                lengths = (int(bits[1]) // 8,) * 2
            assert lengths in (None, (payload["min"], payload["max"])), name
    ours = {attribute["name"] for operation in operations() for attribute in operation["attributes"]}
    since_6_12 = (
        "UHW|COMP_CNTR|_REG_MR_|DMAH|FREE_DMA|ALLOC_DMABUF|PORT_SPEED|BUF|IB_PORT|VAR_OBJ_ALLOC_FLAGS"
    )
    assert [name for name in ours - compared if not re.search(since_6_12, name)] == []


def test_the_text_names_every_operation_and_its_switch():
    text = run("rdmaproxy", "schema").stdout
    assert all(f"  {operation['name']} " in text for operation in operations())
    assert re.search(r"MLX5_IB_METHOD_DEVX_UMEM_REG +delegate, counts as devx_objects, needs devx", text)
    assert "  RDMA_USER_CM_CMD_MIGRATE_ID\n" in text
    assert "0x904 MLX5_CMD_OP_CREATE_SQ, needs raw_packet" in text


def test_one_driver_can_be_chosen():
    listed = json.loads(run("rdmaproxy", "schema", "--json", "--driver", "EFA").stdout)
    assert (listed["version"], [driver["name"] for driver in listed["drivers"]]) == (1, ["efa"])
    refused = run("rdmaproxy", "schema", "--driver", "mlx4", check=False)
    assert refused.status != 0 and "mlx5" in refused.stderr
