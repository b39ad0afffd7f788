//! Lists a driver's methods and commands in one shape, for `rdmaproxy schema` and for tests. The
//! decoder does not use it.

use super::{
    Attr, CORE_IN, CORE_OUT, Driver, Method, Routing, UHW_IN, UHW_OUT, WriteCommand, methods,
};

/// A method or a command, with the payloads that the decoder gives its attributes.
#[derive(Clone)]
pub struct Operation {
    /// The driver that allows it.
    pub driver: &'static Driver,
    /// The kernel's name for the command, or else for the method.
    pub name: &'static str,
    /// The method, which is `INVOKE_WRITE` for a command.
    pub method: &'static Method,
    /// The legacy command, if this is one.
    pub command: Option<&'static WriteCommand>,
    /// What it needs, and what it counts against the sandbox's limits.
    pub routing: Routing,
    /// Its attributes, with those that the driver adds.
    pub attrs: Vec<Attr>,
}

impl Driver {
    /// Lists every method, and then every command, that the driver allows.
    pub fn operations(&'static self) -> impl Iterator<Item = Operation> {
        let methods = self
            .all_methods()
            .map(move |method| self.operation(method, None));
        let commands = self
            .all_commands()
            .map(move |command| self.operation(&methods::INVOKE_WRITE, Some(command)));
        methods.chain(commands)
    }

    fn operation(
        &'static self,
        method: &'static Method,
        command: Option<&'static WriteCommand>,
    ) -> Operation {
        let routing = command.map_or(method.routing, |command| command.routing);
        let data = self.data_for(routing.verb);
        let attrs = self.attrs(method).map(|attr| {
            let payload = match command {
                Some(command) if attr.name == CORE_IN.name => command.request,
                Some(command) if attr.name == CORE_OUT.name => command.response,
                _ if attr.name == UHW_IN.name => data.input,
                _ if attr.name == UHW_OUT.name => data.output,
                _ => attr.payload,
            };
            Attr { payload, ..*attr }
        });
        Operation {
            driver: self,
            name: command.map_or(method.name, |command| command.name),
            method,
            command,
            routing,
            attrs: attrs.collect(),
        }
    }
}

impl std::fmt::Debug for Operation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.name, self.driver.name)
    }
}
