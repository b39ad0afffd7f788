//! DC targets. One receives from any DC initiator that knows its key, and the card keeps it as a QP that cannot send.

use super::buffer::Umems;
use super::errors::Status;
use super::field::{Field, fill};
use super::ifc::{ads, create_dct_in, create_qp_in, dctc, qpc, query_dct_out};
use super::qp::{Qp, SHARED, Service, State, path};

/// Where a QP's context has the fields of a target's.
const SHARED_FIELDS: [(Field, Field); 10] = [
    (dctc::USER_INDEX, qpc::USER_INDEX),
    (dctc::CQN, qpc::CQN_RCV),
    (dctc::RRE, qpc::RRE),
    (dctc::RWE, qpc::RWE),
    (dctc::RAE, qpc::RAE),
    (dctc::MIN_RNR_NAK, qpc::MIN_RNR_NAK),
    (dctc::SRQN_XRQN, qpc::SRQN_RMPN_XRQN),
    (dctc::PD, qpc::PD),
    (dctc::DC_ACCESS_KEY, qpc::DC_ACCESS_KEY),
    (dctc::MY_ADDR_INDEX, path(ads::SRC_ADDR_INDEX)),
];

/// The target that a `CREATE_DCT` describes. It receives at once.
pub fn new(command: &[u8], umems: Umems) -> Result<Qp, Status> {
    let given = create_dct_in::DCT_CONTEXT_ENTRY.bytes(command);
    let mut context = create_qp_in::QPC.zeros();
    fill(&mut context, &[(qpc::NO_SQ, 1), (qpc::RQ_TYPE, SHARED)]);
    for (from, to) in SHARED_FIELDS {
        to.set(&mut context, from.get(given));
    }
    let mut rewritten = create_qp_in::PAS.ending_in(&[]);
    create_qp_in::QPC.put(&mut rewritten, &context);
    let mut target = Qp::of_service(Service::Dynamic, &rewritten, umems)?;
    target.state = State::ReadyToReceive;
    Ok(target)
}

/// Answers `QUERY_DCT`, with the fields that the card keeps.
pub fn query(target: &Qp, reply: &mut [u8]) {
    for (field, kept) in SHARED_FIELDS {
        field
            .within(query_dct_out::DCT_CONTEXT_ENTRY)
            .set(reply, target.get(kept));
    }
}
