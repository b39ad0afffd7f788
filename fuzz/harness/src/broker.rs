//! Fuzzes the broker's decoder with the messages of a parser that has been taken over.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsFd;

use broker::Channel;
use broker::message::{MAX_PAYLOAD, ReplyWords, Request, RequestWords};
use common::packet;
use rustix::net::{RecvFlags, SendFlags};
use zerocopy::IntoBytes;

use crate::choices::Choices;

/// Sends a few messages over a real channel. Each must be refused, or be exactly the encoding of the request that it
/// is taken for. Returns how many were taken.
pub fn broker(input: &[u8]) -> usize {
    let (parser, channel) = packet::pair().unwrap();
    let (channel, mut buffer, mut taken) = (Channel(channel), vec![0; MAX_PAYLOAD], 0);
    Choices(input).repeat(|choices| {
        let words = RequestWords {
            kind: u32::from(choices.byte() % 64) + 1,
            cpu: choices.byte().into(),
            fields: std::array::from_fn(|index| {
                if usize::from(choices.byte()) > 32 * index {
                    choices.number()
                } else {
                    0
                }
            }),
        };
        let extra = choices.among(&[0, 0, 0, 0, 0, 1, 64, MAX_PAYLOAD, MAX_PAYLOAD + 1]);
        let mut bytes = [words.as_bytes(), &vec![7; extra]].concat();
        choices.damage(&mut bytes);
        // An empty message cannot be told from the end of the channel.
        bytes.resize(bytes.len().max(1), 0);
        let descriptors = vec![parser.as_fd(); choices.among(&[0, 0, 0, 1, 1, 2, 4])];
        packet::send(
            &parser,
            &[IoSlice::new(&bytes)],
            &descriptors,
            SendFlags::empty(),
        )
        .unwrap();

        let received = channel
            .receive(&mut buffer)
            .expect("the channel stays open");
        if let Ok(received) = &received {
            let (head, payload) = bytes.split_at(size_of::<RequestWords>());
            assert_eq!(
                (
                    received.request.encode(received.cpu).as_bytes(),
                    received.payload
                ),
                (head, payload)
            );
            assert!(payload.is_empty() || matches!(received.request, Request::WriteMemory { .. }));
            assert_eq!(
                usize::from(received.descriptor.is_some()),
                descriptors.len()
            );
            taken += 1;
        }
        let result = received.map(|_| broker::message::Reply::default());
        let expected = result.as_ref().err().cloned();
        channel.reply(result);
        let mut reply = ReplyWords::default();
        let parts = &mut [
            IoSliceMut::new(reply.as_mut_bytes()),
            IoSliceMut::new(&mut buffer),
        ];
        let (len, _) = packet::receive(&parser, parts, RecvFlags::empty()).unwrap();
        assert_eq!(
            reply
                .decode(&buffer[..len - size_of_val(&reply)], Vec::new())
                .err(),
            expected
        );
    });
    taken
}
