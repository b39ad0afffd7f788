//! Where things are in a card's three BARs. The driver learns the offsets from the answers to its commands.

/// The BAR of the driver's registers.
pub const REGISTER_BAR: usize = 0;
/// The BAR that holds the send queues. An EFA keeps them in its own memory.
pub const SEND_QUEUE_BAR: usize = 2;
/// The BAR of the doorbells. Each page is a user access region (UAR), which belongs to one context.
pub const DOORBELL_BAR: usize = 4;

/// The offset of the MSI-X table in the BAR of registers.
pub const MSIX_TABLE: u32 = 0x2000;

/// The size of a UAR.
pub const UAR_SIZE: u64 = 4096;
/// The number of UARs.
pub const UARS: u64 = 256;
/// One more than the highest number of a QP or a CQ.
pub const QUEUES: u64 = 256;
/// The room for each QP's send queue, in bytes.
pub const SEND_QUEUE_SIZE: u64 = 32 << 10;

/// The size of each BAR.
pub const BAR_SIZES: [u32; 6] = [16 << 10, 0, 8 << 20, 0, 1 << 20, 0];
const _: () = assert!(
    BAR_SIZES[SEND_QUEUE_BAR] as u64 == QUEUES * SEND_QUEUE_SIZE
        && BAR_SIZES[DOORBELL_BAR] as u64 == UARS * UAR_SIZE
);

const DOORBELL_SIZE: u64 = 4;

/// The kinds of queue that have a doorbell. A UAR has an array of doorbells for each kind, in this order.
#[derive(Clone, Copy)]
pub enum Queue {
    /// A QP's send queue.
    Send,
    /// A QP's receive queue.
    Receive,
    /// A CQ.
    Completion,
}

/// One queue's doorbell on one UAR.
pub struct Doorbell {
    /// The UAR's number.
    pub uar: u64,
    /// The kind of queue.
    pub queue: Queue,
    /// The number of the QP or the CQ.
    pub number: u64,
}

impl Doorbell {
    /// The doorbell at an offset in the BAR, if there is one.
    pub fn at(offset: u64) -> Option<Self> {
        let index = offset % UAR_SIZE / DOORBELL_SIZE;
        let kind = usize::try_from(index / QUEUES).ok()?;
        Some(Self {
            uar: offset / UAR_SIZE,
            queue: *[Queue::Send, Queue::Receive, Queue::Completion].get(kind)?,
            number: index % QUEUES,
        })
    }

    /// Its offset in the BAR.
    pub fn offset(&self) -> u64 {
        self.uar * UAR_SIZE + (self.queue as u64 * QUEUES + self.number) * DOORBELL_SIZE
    }
}
