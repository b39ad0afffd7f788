//! One PCI Express function: its configuration space, its BARs and its MSI-X table.

const CONFIG_SIZE: usize = 256;
const COMMAND: usize = 0x04;
const FIRST_BAR: usize = 0x10;
const MSIX_CAPABILITY: u8 = 0x40;
const MSIX_CONTROL: usize = MSIX_CAPABILITY as usize + 2;
const MSIX_ENABLED: u16 = 1 << 15;
const MSIX_MASKED: u16 = 1 << 14;
const EXPRESS_CAPABILITY: u8 = 0x60;

/// The number of MSI-X vectors.
pub const VECTORS: u16 = 16;
const VECTOR_SIZE: usize = 16;
/// The offset of the pending bits from the MSI-X table. They are not kept there: Linux never reads them.
const PENDING_BITS: u32 = 0x800;

/// What tells one kind of card from another.
#[derive(Clone, Copy)]
pub struct Identity {
    /// The vendor ID.
    pub vendor: u16,
    /// The device ID.
    pub device: u16,
    /// The class, subclass and programming interface.
    pub class: u32,
    /// The size of each 32-bit memory BAR: a power of two, or 0 for none.
    pub bars: [u32; 6],
    /// The offset in BAR 0 of a page that the card leaves to the MSI-X table.
    pub msix_table: u32,
}

/// A place in a BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    /// The BAR's number.
    pub bar: usize,
    /// The offset in it.
    pub offset: u64,
}

/// The store that delivers an interrupt.
#[derive(Debug, PartialEq, Eq)]
pub struct Interrupt {
    /// Where to store.
    pub address: u64,
    /// What to store.
    pub data: u32,
}

/// The state of a function.
pub struct Function {
    identity: Identity,
    config: [u8; CONFIG_SIZE],
    /// The bits of `config` that the guest can change.
    writable: [u8; CONFIG_SIZE],
    table: [[u8; VECTOR_SIZE]; VECTORS as usize],
    pending: u64,
}

impl Function {
    /// A function as it is at power-on.
    pub fn new(identity: Identity) -> Self {
        let mut function = Self {
            identity,
            config: [0; CONFIG_SIZE],
            writable: [0; CONFIG_SIZE],
            table: Default::default(),
            pending: 0,
        };
        let ids = u32::from(identity.device) << 16 | u32::from(identity.vendor);
        function.define(0x00, ids, 0);
        // The status says that there is a list of capabilities.
        function.define(COMMAND, 0x10 << 16, 0x07ff);
        function.define(0x08, identity.class << 8, 0);
        for (bar, size) in identity.bars.into_iter().enumerate() {
            function.define(FIRST_BAR + 4 * bar, 0, size.wrapping_neg());
        }
        function.define(0x2c, ids, 0);
        function.define(0x34, MSIX_CAPABILITY.into(), 0);

        let msix = usize::from(MSIX_CAPABILITY);
        let header = u32::from(VECTORS - 1) << 16 | u32::from(EXPRESS_CAPABILITY) << 8 | 0x11;
        function.define(msix, header, u32::from(MSIX_ENABLED | MSIX_MASKED) << 16);
        function.define(msix + 4, identity.msix_table, 0);
        function.define(msix + 8, identity.msix_table + PENDING_BITS, 0);

        // An endpoint of version 2, whose link can and does run 16 lanes at 32 GT/s.
        let (express, link) = (usize::from(EXPRESS_CAPABILITY), 16 << 4 | 5);
        function.define(express, 2 << 16 | 0x10, 0);
        function.define(express + 0x08, 0, 0x7fff);
        function.define(express + 0x0c, link, 0);
        function.define(express + 0x10, link << 16, 0);
        function.define(express + 0x2c, 0x3e, 0);
        function
    }

    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        self.config[offset..][..4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..][..4].copy_from_slice(&writable.to_le_bytes());
    }

    /// Fills `data` from configuration space. What lies past its end is left alone.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        for (byte, value) in data.iter_mut().zip(self.config.iter().skip(offset)) {
            *byte = *value;
        }
    }

    /// Changes the writable bits of configuration space.
    pub fn write_config(&mut self, offset: usize, data: &[u8]) {
        let bytes = self.config.iter_mut().zip(self.writable).skip(offset);
        for ((byte, writable), value) in bytes.zip(data) {
            *byte = *byte & !writable | value & writable;
        }
    }

    /// The register at a physical address, if a BAR is there.
    pub fn decode(&self, address: u64) -> Option<Register> {
        let mut bars = self.identity.bars.into_iter().enumerate();
        bars.find_map(|(bar, size)| {
            let mut base = [0; 4];
            self.read_config(FIRST_BAR + 4 * bar, &mut base);
            let offset = address.checked_sub(u32::from_le_bytes(base).into())?;
            (offset < size.into()).then_some(Register { bar, offset })
        })
    }

    /// The bytes of the MSI-X table that an access covers, if it is to the table.
    pub fn msix_bytes(&mut self, register: Register, length: usize) -> Option<&mut [u8]> {
        let offset = register.offset.checked_sub(self.identity.msix_table.into());
        let offset = usize::try_from(offset.filter(|_| register.bar == 0)?).ok()?;
        let table = self.table.as_flattened_mut();
        table.get_mut(offset..)?.get_mut(..length)
    }

    /// Adds the vectors in `raised` to the pending ones, and takes those that are not masked.
    pub fn deliverable(&mut self, raised: u64) -> Vec<Interrupt> {
        self.pending |= raised;
        let mut interrupts = Vec::new();
        let control = [self.config[MSIX_CONTROL], self.config[MSIX_CONTROL + 1]];
        if u16::from_le_bytes(control) & (MSIX_ENABLED | MSIX_MASKED) != MSIX_ENABLED {
            return interrupts;
        }
        for (vector, entry) in self.table.iter().enumerate() {
            let (words, _) = entry.as_chunks();
            let [low, high, data, control] = [0, 1, 2, 3].map(|at| u32::from_le_bytes(words[at]));
            let address = u64::from(high) << 32 | u64::from(low);
            if self.pending & 1 << vector != 0 && control & 1 == 0 && address != 0 {
                self.pending &= !(1 << vector);
                interrupts.push(Interrupt { address, data });
            }
        }
        interrupts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn function() -> Function {
        let bars = [0x4000, 0, 0x1000, 0, 0, 0];
        Function::new(Identity {
            vendor: 1,
            device: 2,
            class: 3,
            bars,
            msix_table: 0x3000,
        })
    }

    #[test]
    fn a_bar_tells_its_size_and_decodes_where_it_is_put() {
        let (mut function, mut size) = (function(), [0; 4]);
        function.write_config(FIRST_BAR + 8, &[0xff; 4]);
        function.read_config(FIRST_BAR + 8, &mut size);
        assert_eq!(u32::from_le_bytes(size), 0xffff_f000);
        function.write_config(FIRST_BAR + 8, &0x8000_0000_u32.to_le_bytes());
        assert_eq!(
            function.decode(0x8000_0010),
            Some(Register {
                bar: 2,
                offset: 0x10
            })
        );
        assert_eq!(function.decode(0x8000_1000), None);
        function.write_config(usize::MAX, &[0xff; 4]);
    }

    #[test]
    fn a_masked_interrupt_waits() {
        let mut function = function();
        function.write_config(MSIX_CONTROL, &MSIX_ENABLED.to_le_bytes());
        let second = Register {
            bar: 0,
            offset: 0x3010,
        };
        let entry = [0xfee0_0000, 0, 0x31, 1].map(u32::to_le_bytes);
        function
            .msix_bytes(second, 16)
            .unwrap()
            .copy_from_slice(entry.as_flattened());
        assert_eq!(function.deliverable(0b10), []);
        function.msix_bytes(second, 16).unwrap()[12] = 0;
        assert_eq!(
            function.deliverable(0),
            [Interrupt {
                address: 0xfee0_0000,
                data: 0x31
            }]
        );
        assert_eq!(function.deliverable(0), []);
    }
}
