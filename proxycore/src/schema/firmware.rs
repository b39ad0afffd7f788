//! Allow-lists for the firmware commands that some methods pass to the device, as those of mlx5's
//! DEVX interface do.

use super::CallArgs;
use crate::policy::{Feature, Features};
use crate::{Errno, Failure};

/// A big-endian number of up to 32 bits at any bit offset, as firmware interfaces define them.
#[derive(Clone, Copy, Debug)]
pub struct BitField {
    /// The C struct that holds the field, in the driver's description of the interface.
    pub layout: &'static str,
    /// The field's member in that struct.
    pub name: &'static str,
    /// The offset in bits from the start of the command.
    pub offset: usize,
    /// The width in bits.
    pub width: usize,
}

impl BitField {
    pub(super) const fn new(
        layout: &'static str,
        name: &'static str,
        offset: usize,
        width: usize,
    ) -> BitField {
        BitField {
            layout,
            name,
            offset,
            width,
        }
    }

    /// Reads the field. Bits past the end of the command read as zero, as they do for the firmware.
    fn read(&self, command: &[u8]) -> u32 {
        (self.offset..self.offset + self.width).fold(0, |value, bit| {
            let byte = command.get(bit / 8).copied().unwrap_or(0);
            (value << 1) | u32::from((byte >> (7 - bit % 8)) & 1)
        })
    }
}

/// A group of values that a field may have.
#[derive(Clone, Copy, Debug)]
pub struct Allowed {
    /// The policy's features that must all be on for these values.
    pub needs: &'static [Feature],
    /// Each value with its C name, which is empty if it has none.
    pub values: &'static [(&'static str, u32)],
}

impl Allowed {
    /// The value 0, with no feature needed.
    pub const ZERO: Allowed = Allowed::with(&[], &[("", 0)]);

    pub(super) const fn with(
        needs: &'static [Feature],
        values: &'static [(&'static str, u32)],
    ) -> Allowed {
        Allowed { needs, values }
    }
}

/// A rule that, in the commands that it covers, a field must have one of the listed values.
#[derive(Clone, Copy, Debug)]
pub struct FirmwareRule {
    /// The rule covers only the commands that these methods carry. Empty means every method.
    pub methods: &'static [&'static str],
    /// The rule covers only the commands with these opcodes. Empty means every opcode.
    pub opcodes: &'static [(&'static str, u32)],
    /// The field to check.
    pub field: BitField,
    /// The values that it may have.
    pub allowed: &'static [Allowed],
}

impl FirmwareRule {
    /// Checks the firmware command among `args`, if there is one, against each rule that covers it.
    pub(crate) fn check_all(
        rules: &[FirmwareRule],
        method: &str,
        args: CallArgs<'_>,
        features: &Features,
    ) -> Result<(), Failure> {
        /// A firmware command starts with its opcode.
        const OPCODE: BitField = BitField::new("", "opcode", 0, 16);
        let Some(command) = args.0.iter().find(|arg| arg.attr.is_firmware_command()) else {
            return Ok(());
        };
        let opcode = OPCODE.read(&command.bytes);
        let mut covering = rules.iter().filter(|rule| rule.covers(method, opcode));
        covering.try_for_each(|rule| rule.check(&command.bytes, features))
    }

    fn covers(&self, method: &str, opcode: u32) -> bool {
        (self.methods.is_empty() || self.methods.contains(&method))
            && (self.opcodes.is_empty() || self.opcodes.iter().any(|(_, listed)| *listed == opcode))
    }

    /// Refuses the command unless the field has a listed value whose features are on.
    fn check(&self, command: &[u8], features: &Features) -> Result<(), Failure> {
        let value = self.field.read(command);
        let field = self.field.name;
        let listed = self.allowed.iter().find_map(|allowed| {
            let (name, _) = allowed.values.iter().find(|(_, listed)| *listed == value)?;
            Some((name, allowed.needs))
        });
        let Some((name, needs)) = listed else {
            let reason = format!("a firmware command's {field} may not be {value:#x}");
            return Err(Failure::refused(Errno::EOPNOTSUPP, reason));
        };
        let granted = needs
            .iter()
            .try_for_each(|feature| features.require(*feature, Errno::EOPNOTSUPP));
        granted.map_err(|mut failure| {
            if let Failure::Refused(refusal) = &mut failure {
                let subject = if name.is_empty() { field } else { name };
                refusal.reason = format!("{subject}: {}", refusal.reason);
            }
            failure
        })
    }
}
