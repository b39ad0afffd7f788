//! The Internet checksum, and the headers into which the card puts it.

use super::field::Field;
use super::formats::{ETHERNET_HEADER, ipv4};

// EtherTypes, and the size of what each announces.
const VLAN: [u8; 2] = [0x81, 0x00];
const VLAN_TAG: usize = 4;
const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const IPV6_HEADER: usize = 40;
const IPV6_NEXT_HEADER: Field = Field::new(6 * 8, 8);

// IP's protocols, and where each has its checksum.
const TCP: u64 = 6;
const TCP_CHECKSUM: Field = Field::new(16 * 8, 16);
/// IP's number for UDP.
pub const UDP: u64 = 17;
const UDP_CHECKSUM: Field = Field::new(6 * 8, 16);

/// The ones' complement sum of the data's 16-bit words.
pub fn sum(data: &[u8]) -> u64 {
    let words = data.chunks(2).map(|word| Field::new(0, 16).get(word));
    words.fold(0, |sum, word| {
        let sum = sum + word;
        (sum & 0xffff) + (sum >> 16)
    })
}

/// Sets the checksum of an IPv4 header.
pub fn seal_ipv4(header: &mut [u8]) {
    ipv4::CHECKSUM.set(header, 0);
    ipv4::CHECKSUM.set(header, !sum(header));
}

/// Finishes a frame's TCP or UDP checksum. Linux has left the sum of the pseudo-header in its place. Gives `None` for
/// any other frame.
pub fn finish_transport(frame: &mut [u8]) -> Option<()> {
    let mut start = ETHERNET_HEADER;
    while frame.get(start - 2..start)? == VLAN {
        start += VLAN_TAG;
    }
    let (header, packet) = frame.split_at_mut(start);
    let (protocol, size) = match *header.last_chunk()? {
        IPV4 => (
            ipv4::PROTOCOL.get(packet),
            usize::try_from(4 * ipv4::HEADER_WORDS.get(packet)).ok()?,
        ),
        IPV6 => (IPV6_NEXT_HEADER.get(packet), IPV6_HEADER),
        _ => return None,
    };
    let field = match protocol {
        TCP => TCP_CHECKSUM,
        UDP => UDP_CHECKSUM,
        _ => return None,
    };
    let segment = packet.get_mut(size..)?;
    // To UDP, a checksum of 0 means none. All ones is the same number.
    let checksum = match sum(segment) {
        0xffff => 0xffff,
        sum => !sum,
    };
    field.set(segment, checksum);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn carries_wrap_and_an_odd_byte_is_padded() {
        assert_eq!(sum(&[0xff, 0xff, 0x00, 0x02, 0x10]), 0x1002);
    }

    #[test]
    fn a_truncated_frame_is_left_alone() {
        let mut frame = [0; 20];
        frame[12..14].copy_from_slice(&IPV6);
        for length in 0..frame.len() {
            assert_eq!(finish_transport(&mut frame[..length]), None);
        }
    }
}
