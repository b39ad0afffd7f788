//! Fuzzes the decoder of the commands that are written to `rdma_cm`.

use proxycore::cm::{OPERATIONS, decode};

use crate::choices::Choices;
use crate::memory::FlatMemory;

const HEADER_LEN: usize = 8;

/// A bound on the length of every request and response.
const MAX_MESSAGE_LEN: usize = 1024;

/// Decodes a few commands, and checks that what each would send to the kernel is consistent.
/// Returns how many were accepted.
pub fn rdma_cm(input: &[u8]) -> usize {
    let mut accepted = 0;
    Choices(input).repeat(|choices| {
        let number = OPERATIONS[usize::from(choices.byte()) % OPERATIONS.len()].number;
        let len = match choices.byte() {
            // The sizes of the commands' structs.
            0..200 => choices.among(&[16, 24, 8, 32, 40, 64, 80, 144, 152, 272, 280, 288, 296]),
            _ => choices.word() % 512,
        };
        let room = choices.among(&[4, 8, 24, 512, 0, u16::MAX]);
        // `struct rdma_ucm_cmd_hdr`: the command, its length at byte 4, and the room for its
        // response at byte 6.
        let header = u64::from(number) | u64::from(len) << 32 | u64::from(room) << 48;
        let mut bytes = [header.to_le_bytes().to_vec(), choices.sparse(len.into())].concat();
        choices.damage(&mut bytes);

        let memory = FlatMemory(choices.sparse(512).into());
        let Ok(mut command) = decode(&memory, &bytes) else {
            return;
        };
        accepted += 1;
        assert!(!command.to_string().contains('\n'));
        let request = command.request();
        let stated = |at: usize| usize::from(u16::from_le_bytes([request[at], request[at + 1]]));
        assert_eq!(request[..4], bytes[..4]);
        assert_eq!(HEADER_LEN + stated(4), request.len());
        assert_eq!(stated(6), command.response_mut().len());
        assert!(request.len().max(stated(6)) <= MAX_MESSAGE_LEN);
    });
    accepted
}
