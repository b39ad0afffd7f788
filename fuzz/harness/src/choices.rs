//! Reads the fuzzer's input as a series of choices. Past its end every byte is 0, which always
//! picks the well-formed alternative.

/// The input that has not been consumed yet.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn word(&mut self) -> u16 {
        u16::from_le_bytes([self.byte(), self.byte()])
    }

    /// Returns true for half of all bytes.
    pub fn sometimes(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    /// Returns true for one byte in sixteen.
    pub fn rarely(&mut self) -> bool {
        self.byte() >= 240
    }

    /// Picks one of `all`.
    pub fn among<T: Copy>(&mut self, all: &[T]) -> T {
        all[usize::from(self.byte()) % all.len()]
    }

    /// Picks a number, favouring small ones, single bits and the top of the range.
    pub fn number(&mut self) -> u64 {
        match self.byte() % 4 {
            0 => u64::from(self.byte() % 16),
            1 => 1 << (self.byte() % 64),
            2 => u64::MAX - u64::from(self.byte()),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    /// Returns `len` bytes that are zero but for a few numbers.
    pub fn sparse(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        while len > 0 && self.sometimes() {
            let place = &mut bytes[usize::from(self.word()) % len..];
            let number = self.number().to_le_bytes();
            let width = self.among(&[1, 2, 4, 8]).min(place.len());
            place[..width].copy_from_slice(&number[..width]);
        }
        bytes
    }

    /// Occasionally overwrites some of the bytes, or truncates them.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        while !bytes.is_empty() && self.rarely() {
            let place = usize::from(self.word()) % bytes.len();
            if self.rarely() {
                bytes.truncate(place);
            } else {
                bytes[place] = self.byte();
            }
        }
    }

    /// Runs `step` once, and again while input is left, up to eight times.
    pub fn repeat(&mut self, mut step: impl FnMut(&mut Self)) {
        for _ in 0..8 {
            step(self);
            if self.0.is_empty() {
                break;
            }
        }
    }
}
