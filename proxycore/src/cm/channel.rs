//! The ids of one open file.
//!
//! The tenant knows an id by a number of ours. So it cannot name a connection request that has not been
//! judged, and the kernel's id can be replaced, which is the only way to undo a bind.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use super::operations::{ACCEPT_VALID, DESTROY_ID, LEAVE_MCAST, MIGRATE_FD, QUERY_ROUTE};
use super::queue::Held;
use super::{Command, HostFile, Kind, Manager, NODE};
use crate::policy::Resource;
use crate::schema::Field;
use crate::{Caller, Charge, Errno, Failure};

/// In `struct rdma_ucm_query_route_resp`. An id with no device has port 0.
const ROUTE_PORT: Field = Field::new("port_num", 196, 1);
const ROUTE_DEVICE: Field = Field::new("ibdev_index", 200, 4);
const ROUTE_SOURCE: std::ops::Range<usize> = 24..40;

/// How many of an id's commands may have ended in an event that nobody has read. The kernel would queue any number.
const MAX_UNREAD: u32 = 8;

pub(super) struct Channel {
    pub manager: Arc<Manager>,
    pub file: Arc<dyn HostFile>,
    pub opener: Caller,
    pub ids: HashMap<u32, Id>,
    /// By the kernel's number, which the tenant uses too.
    pub groups: HashMap<u32, Group>,
    pub held: VecDeque<Held>,
    /// Libraries try every address that they find, and the search for an explanation is slow.
    has_explained: bool,
}

pub(super) struct Id {
    /// The kernel's number. An id that strayed has none, until it is next used.
    pub number: Option<u32>,
    pub uid: u64,
    /// librdmacm waits for this many events to be acknowledged before it frees the id.
    pub delivered: u32,
    /// Its commands that end in an event, less the events delivered.
    pub unread: u32,
    /// Who last used it.
    pub caller: Caller,
    /// What makes it anew. A connection request's has none.
    creation: Option<Box<Command>>,
    options: BTreeMap<(u64, u64), Command>,
    groups: BTreeSet<u32>,
    _charge: Charge,
}

/// A membership of a multicast group.
pub(super) struct Group {
    pub id: u32,
    pub uid: u64,
    pub delivered: u32,
    _charge: Charge,
}

pub(super) enum Place {
    Nowhere,
    Granted { source: Vec<u8> },
    Foreign,
}

pub(super) fn foreign() -> Failure {
    let reason =
        "the address leads to a device outside the grant; use an address of a granted device";
    Failure::refused(Errno::ENODEV, reason)
}

/// Destroys an id of the kernel's. That can wait for the peer.
pub(super) fn destroy(file: &dyn HostFile, caller: Caller, number: u32) {
    // It fails only for an id that is not this file's, which then goes with its own file.
    let _ = file.call(caller, &mut Command::blank(&DESTROY_ID).with_id(number));
}

impl Channel {
    pub fn new(manager: &Arc<Manager>, file: Arc<dyn HostFile>, opener: Caller) -> Channel {
        Channel {
            manager: Arc::clone(manager),
            file,
            opener,
            ids: HashMap::new(),
            groups: HashMap::new(),
            held: VecDeque::new(),
            has_explained: false,
        }
    }

    fn charge(&self) -> Result<Charge, Failure> {
        self.manager.grant.budget.charge(Resource::CmIds, 1)
    }

    pub fn add(&mut self, caller: Caller, number: Option<u32>) -> Result<(u32, &mut Id), Failure> {
        let id = Id {
            number,
            uid: 0,
            delivered: 0,
            unread: 0,
            caller,
            creation: None,
            options: BTreeMap::new(),
            groups: BTreeSet::new(),
            _charge: self.charge()?,
        };
        let mut name = self.manager.next_name();
        // The kernel drops the events of an id whose uid is 0.
        while name == 0 || self.ids.contains_key(&name) {
            name = self.manager.next_name();
        }
        Ok((name, self.ids.entry(name).or_insert(id)))
    }

    pub fn id(&mut self, name: u32) -> Result<&mut Id, Failure> {
        Ok(self.ids.get_mut(&name).ok_or(Errno::ENOENT)?)
    }

    pub fn create(&mut self, caller: Caller, command: &mut Command) -> Result<(), Failure> {
        let (name, id) = self.add(caller, None)?;
        id.uid = command.uid();
        id.creation = Some(Box::new(command.clone().with_uid(name.into())));
        if let Err(failure) = self.number(caller, name) {
            self.ids.remove(&name);
            return Err(failure);
        }
        command.set_word(name);
        Ok(())
    }

    /// The kernel's number for an id, which this makes if there is none.
    fn number(&mut self, caller: Caller, name: u32) -> Result<u32, Failure> {
        let id = self.ids.get_mut(&name).ok_or(Errno::ENOENT)?;
        id.caller = caller;
        if let Some(number) = id.number {
            return Ok(number);
        }
        let mut creation = id.creation.clone().ok_or(Errno::ENXIO)?;
        self.file.call(caller, &mut creation)?;
        let number = *id.number.insert(creation.word());
        for option in id.options.values() {
            self.file
                .call(caller, &mut option.clone().with_id(number))?;
        }
        Ok(number)
    }

    pub fn place(&self, number: u32) -> Result<Place, Failure> {
        let mut query = Command::blank(&QUERY_ROUTE).with_id(number);
        self.file.call(self.opener, &mut query)?;
        let route = &query.response;
        Ok(if ROUTE_PORT.read(route) == 0 {
            Place::Nowhere
        } else if self
            .manager
            .scope
            .has_device(ROUTE_DEVICE.read(route) as u32)
        {
            let source = route[ROUTE_SOURCE].to_vec();
            Place::Granted { source }
        } else {
            Place::Foreign
        })
    }

    /// Takes an id off a foreign device, and leaves it as if it had never been bound.
    pub fn evict(&mut self, name: u32) {
        if let Some(number) = self.ids.get_mut(&name).and_then(|id| id.number.take()) {
            destroy(&*self.file, self.opener, number);
        }
    }

    /// Runs a command on an id that exists.
    pub fn act(&mut self, caller: Caller, command: &mut Command) -> Result<(), Failure> {
        let (name, kind) = (command.id(), command.kind());
        let ends_in_event =
            matches!(kind, Kind::Resolve | Kind::Start) || command.path_source().is_some();
        if ends_in_event {
            self.make_room_for_event(name)?;
        }
        let number = self.number(caller, name)?;
        self.admit(number, command)?;
        let charge = (kind == Kind::Join).then(|| self.charge()).transpose()?;

        let mut sent = command.clone().with_id(number).with_uid(name.into());
        let result = self.file.call(caller, &mut sent);
        let picks_device = kind == Kind::Bind
            || kind == Kind::Resolve && (command.names_source() || result.is_err());
        // A resolution can end at any moment, so a query is judged after it has run.
        if (picks_device || kind == Kind::Query) && matches!(self.place(number)?, Place::Foreign) {
            if picks_device {
                self.evict(name);
            }
            return Err(foreign());
        }
        match result {
            Err(Failure::Kernel(errno)) if picks_device => return Err(self.explain(caller, errno)),
            other => other?,
        }

        command.response = sent.response;
        let id = self.id(name)?;
        id.unread += u32::from(ends_in_event);
        if kind == Kind::Accept && command.get(ACCEPT_VALID) != 0 {
            id.uid = command.uid();
        } else if kind == Kind::SetOption && command.path_source().is_none() {
            id.options.insert(command.option_key(), command.clone());
        } else if let Some(_charge) = charge {
            id.groups.insert(command.word());
            let group = Group {
                id: name,
                uid: command.uid(),
                delivered: 0,
                _charge,
            };
            self.groups.insert(command.word(), group);
        }
        Ok(())
    }

    fn make_room_for_event(&mut self, name: u32) -> Result<(), Failure> {
        if self.id(name)?.unread < MAX_UNREAD {
            return Ok(());
        }
        if self.has_event() {
            let reason = format!(
                "the id has {MAX_UNREAD} events that were not read; read them with rdma_get_cm_event"
            );
            return Err(Failure::refused(Errno::ENOBUFS, reason));
        }
        // Its events were of those that the tenant does not get.
        self.id(name)?.unread = 0;
        Ok(())
    }

    /// The caller need not have read the event that says where its id is.
    fn admit(&self, number: u32, command: &Command) -> Result<(), Failure> {
        let needs_device = match command.kind() {
            Kind::Query => return Ok(()),
            Kind::SetOption if command.path_source().is_none() => return Ok(()),
            Kind::Bind | Kind::Resolve | Kind::Listen => false,
            _ => true,
        };
        match self.place(number)? {
            Place::Foreign => Err(foreign()),
            // The kernel would say the same, unless a resolution ended in between.
            Place::Nowhere if needs_device => Err(Errno::EINVAL.into()),
            // On InfiniBand the kernel may send from whichever device has the path's source.
            Place::Granted { source } if command.path_source().is_some_and(|gid| gid != source) => {
                Err(Failure::invalid(
                    "the path does not start at the id's own GID",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Adds the cause to the kernel's bare answer to a bind or a resolution, if we know it.
    pub fn explain(&mut self, caller: Caller, errno: Errno) -> Failure {
        let reason = match errno.0 {
            libc::EACCES => {
                Some("the proxy lends no CAP_NET_BIND_SERVICE; use a port from 1024 up".to_owned())
            }
            libc::ENODEV
            | libc::EADDRNOTAVAIL
            | libc::ENETUNREACH
            | libc::EHOSTUNREACH
            | libc::ETIMEDOUT
                if !self.has_explained =>
            {
                self.has_explained = true;
                self.manager.scope.lack(caller)
            }
            _ => None,
        };
        reason.map_or(errno.into(), |reason| Failure::explained(errno, reason))
    }

    pub fn report(&self, caller: Caller, operation: &'static str, failure: &Failure) {
        self.manager.grant.report(caller, NODE, operation, failure);
    }

    /// Returns how many of the group's events were delivered.
    pub fn leave(&mut self, caller: Caller, number: u32) -> Result<u32, Failure> {
        let name = self.groups.get(&number).ok_or(Errno::ENOENT)?.id;
        self.file
            .call(caller, &mut Command::blank(&LEAVE_MCAST).with_id(number))?;
        self.id(name)?.groups.remove(&number);
        self.held.retain(|held| held.group != Some(number));
        Ok(self
            .groups
            .remove(&number)
            .map_or(0, |group| group.delivered))
    }

    /// Forgets an id, and any request to it that the tenant has not seen. Returns them, the id last.
    pub fn remove(&mut self, name: u32) -> Result<Vec<Id>, Failure> {
        let id = self.ids.remove(&name).ok_or(Errno::ENOENT)?;
        for number in &id.groups {
            self.groups.remove(number);
        }
        let requests = self
            .take_held(name)
            .into_iter()
            .filter_map(|held| held.request);
        let requests = requests.filter_map(|request| self.ids.remove(&request));
        Ok(requests.chain([id]).collect())
    }

    /// Moves an id here, with its memberships and its events.
    pub fn adopt(
        &mut self,
        caller: Caller,
        from: &mut Channel,
        command: &Command,
    ) -> Result<(), Failure> {
        let name = command.id();
        if self.ids.contains_key(&name) {
            return Err(Errno::EBUSY.into());
        }
        if let Some(number) = from.id(name)?.number {
            let old = from.file.descriptor() as u64;
            let mut sent = command.clone().with_id(number).with(MIGRATE_FD, old);
            self.file.call(caller, &mut sent)?;
        }
        let id = from.ids.remove(&name).ok_or(Errno::ENOENT)?;
        let groups = id
            .groups
            .iter()
            .filter_map(|number| from.groups.remove_entry(number));
        self.groups.extend(groups);
        self.ids.insert(name, id);
        self.held.extend(from.take_held(name));
        Ok(())
    }
}
