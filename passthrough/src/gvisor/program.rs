//! One attached program, and the thread that keeps its pinned pages safe.
//!
//! The sentry does not know that a page is pinned, and may free it or move the program to a copy. It always
//! unmaps the page from the stub first. A userfaultfd reports that, and holds the sentry until the report
//! is read. So the thread unpins whatever is lost, and only then reads.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::{ArcRwLockReadGuard, Mutex, RawRwLock, RwLock};
use proxycore::{Errno, Failure, Loss, Need, OnLoss, Token, Watch};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::process::{Signal, pidfd_send_signal};

use super::pins::Pins;
use super::{MAX_WATCHES, Sandbox};
use crate::delegate::{Mapper, Stub};
use crate::maps::{Vma, file_id, holes, overlapping};
use crate::sys::userfault::Userfault;
use crate::thread::Thread;
use crate::trouble;

pub(crate) struct Program {
    id: u64,
    pub stub: Arc<Stub>,
    sandbox: Arc<Sandbox>,
    sentry: Thread,
    userfault: Userfault,
    /// Part of its first window. The sentry unmaps that when the program ends, and at no other time.
    sentinel: Range<u64>,
    /// Locked for reading during each of its requests, and for writing while a report is handled. So no
    /// report is handled between the start of a watch and the booking of what was pinned.
    gate: Arc<RwLock<()>>,
    /// Locked for reading while a delegate works for another program's request. Nothing else is waited for
    /// under its write lock, so that cannot deadlock as the gate would.
    has_ended: RwLock<bool>,
    token: Mutex<Option<Token>>,
    pins: Mutex<Pins>,
}

impl Program {
    /// Makes the program's first delegate, and starts its thread.
    pub fn start(
        sandbox: &Arc<Sandbox>,
        id: u64,
        sentry: Thread,
        stub: Arc<Stub>,
        userfault: Userfault,
    ) -> Result<Arc<Program>, Failure> {
        let sentinel =
            (sandbox.pool).with_stub_delegate(&stub, |delegate| Ok(delegate.output_pages()))?;
        let program = Arc::new(Program {
            id,
            stub,
            sandbox: Arc::clone(sandbox),
            sentry,
            userfault,
            sentinel,
            gate: Arc::default(),
            has_ended: RwLock::new(false),
            token: Mutex::default(),
            pins: Mutex::default(),
        });
        // The thread comes first: a report that nobody read would hold the sentry for good.
        let (armed, is_armed) = crossbeam_channel::bounded(1);
        let thread = std::thread::Builder::new()
            .name("pins".to_owned())
            .stack_size(256 << 10);
        let started = thread.spawn({
            let program = Arc::clone(&program);
            move || program.guard(&armed)
        });
        let started = started.and_then(|_| is_armed.recv().map_err(std::io::Error::other)?);
        if let Err(error) = started {
            sandbox.pool.end_stub(&program.stub);
            return Err(trouble("watch a stub's memory")(error));
        }
        Ok(program)
    }

    /// True only once its delegates are gone.
    pub fn has_ended(&self) -> bool {
        *self.has_ended.read()
    }

    /// Lets requests name the program by `token` alone, if `is_proven`.
    pub fn take_token(
        self: &Arc<Self>,
        token: Token,
        is_proven: impl FnOnce() -> bool,
    ) -> Result<(), Failure> {
        let _gate = self.gate.read();
        if self.has_ended() || !is_proven() {
            return Err(Failure::refused(
                Errno::ESRCH,
                "the program ended while it was being attached",
            ));
        }
        let mut by_token = self.sandbox.by_token.write();
        if let Some(old) = self.token.lock().replace(token) {
            by_token.remove(&old);
        }
        by_token.insert(token, Arc::clone(self));
        self.sandbox.by_id.write().insert(self.id, Arc::clone(self));
        Ok(())
    }

    pub fn enter(self: Arc<Self>) -> Option<Box<dyn proxycore::Program>> {
        let _gate = self.gate.read_arc();
        (!self.has_ended()).then(|| {
            Box::new(Entered {
                program: self,
                _gate,
            }) as _
        })
    }

    /// Registers the mappings that hold `pages`.
    fn watch_mappings(&self, pages: &Range<u64>, is_touched: bool) -> Result<(), Failure> {
        let is_own = pages.end <= self.stub.reserved.start;
        let all = Vma::all_of(&self.stub.thread).map_err(trouble("read a stub's mappings"))?;
        let vmas = overlapping(&all, pages);
        let is_mapped = is_own && holes(vmas, pages).is_empty();
        // A page that is mapped only for reading may be shared with a fork, and be copied at the next write.
        let is_ready = is_mapped && vmas.iter().all(Vma::is_writable);
        if !is_touched && !is_ready {
            return Err(Failure::Needs(Need::Memory));
        }
        if !is_mapped {
            return Err(Errno::EFAULT.into());
        }
        for vma in vmas {
            let registered = self.userfault.register(&vma.pages);
            if registered.is_ok() && self.userfault.covers(&vma.pages) {
                self.pins.lock().note_watched(vma);
            } else if registered.is_ok() || !is_touched {
                // The sentry has just changed the mapping.
                return Err(Failure::Needs(Need::Memory));
            } else {
                let reason = "under gVisor, memory that is mapped from a file on disk or a read-only file \
                    cannot be pinned; copy it to anonymous memory or /dev/shm";
                return Err(Failure::refused(Errno::EFAULT, reason));
            }
        }
        Ok(())
    }

    /// The program's thread. It says on `armed` whether the program's end will be reported.
    fn guard(&self, armed: &crossbeam_channel::Sender<std::io::Result<()>>) {
        let arming = self.stub.thread.pidfd().and_then(|stub| {
            self.userfault.register(&self.sentinel)?;
            Ok(stub)
        });
        let stub = match arming {
            Ok(stub) => stub,
            Err(error) => return drop(armed.send(Err(error))),
        };
        let _ = armed.send(Ok(()));
        loop {
            let mut polled = [
                PollFd::new(&self.userfault, PollFlags::IN),
                PollFd::new(&stub, PollFlags::IN),
            ];
            if poll(&mut polled, None).is_err() {
                continue;
            }
            let has_died = !polled[1].revents().is_empty();
            if has_died {
                self.end_sandbox("a stub process of the sandbox died");
            }
            let _gate = self.gate.write();
            let is_running = self.handle_report(has_died);
            self.userfault.release();
            if !is_running {
                return;
            }
        }
    }

    /// Unpins what the program has lost. False if it has ended.
    fn handle_report(&self, has_died: bool) -> bool {
        // Mappings that cannot be read count as gone, which unpins everything.
        let now = Vma::all_of(&self.stub.thread).unwrap_or_default();
        let is_running = !has_died
            && overlapping(&now, &self.sentinel)
                .iter()
                .any(|vma| vma.is_window);
        let (kept, loss) = match is_running {
            true => (&now[..], Loss::Unmapped),
            false => (&[][..], Loss::Ended),
        };
        let lost = self.pins.lock().lost_in(kept);
        lost.iter().for_each(|on_loss| on_loss(loss));
        if !is_running {
            self.end(&now);
            return false;
        }
        // A mapping that the sentry has made again with the same pages is no longer registered.
        let needed = self.pins.lock().rewatch(&now);
        if needed
            .iter()
            .any(|pages| self.userfault.register(pages).is_err())
        {
            self.end_sandbox("the worker could not go on watching a program's memory");
        }
        true
    }

    /// Leaves the stub as the sentry expects to find it in its pool.
    fn end(&self, vmas: &[Vma]) {
        let mut has_ended = self.has_ended.write();
        *has_ended = true;
        if let Some(token) = self.token.lock().take() {
            self.sandbox.by_token.write().remove(&token);
        }
        self.sandbox.by_id.write().remove(&self.id);
        // A request that was under way may have mapped something after the sentry had cleared the stub.
        let application = 0..self.stub.reserved.end;
        if !overlapping(vmas, &application).is_empty() {
            let _ = self.unmap(&application);
        }
        self.sandbox.pool.end_stub(&self.stub);
    }

    /// Unmaps pages from the stub. If the sandbox is frozen, this waits for it to thaw.
    fn unmap(&self, pages: &Range<u64>) -> Result<(), Failure> {
        loop {
            match (self.sandbox.pool)
                .with_stub_delegate(&self.stub, |delegate| delegate.unmap(pages))
            {
                Err(Failure::Needs(Need::Later)) => std::thread::sleep(Duration::from_millis(50)),
                result => return result,
            }
        }
    }

    /// Kills the sentry, if it could now give a pinned page to another process without a report.
    fn end_sandbox(&self, cause: &str) {
        if self.sentry.is_dying() || self.pins.lock().is_empty() {
            return;
        }
        if let Ok(sentry) = self.sentry.pidfd() {
            let _ = pidfd_send_signal(sentry, Signal::KILL);
        }
        (self.sandbox.config.warn)(&format!(
            "{cause} while a device could reach that memory, so the sandbox was ended"
        ));
    }
}

impl Mapper for Program {
    /// Each host file is opened through a mount of its own, which tells its mappings from another's.
    fn unmap_file(&self, file: BorrowedFd<'_>) {
        let has_ended = self.has_ended.read();
        let mount_of = |base, path: &str| {
            statx(base, path, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)
                .map(|status| status.stx_mnt_id)
        };
        let unmap = || {
            let failed = trouble("find a file's mappings");
            let id = file_id(file).map_err(&failed)?;
            let mount = mount_of(file, "").map_err(|error| failed(error.into()))?;
            for vma in Vma::all_of(&self.stub.thread).map_err(&failed)? {
                let link = || format!("/proc/{}/{}", self.stub.thread.tid, Vma::link(&vma.pages));
                if vma.file == id && mount_of(CWD, &link()) == Ok(mount) {
                    self.unmap(&vma.pages)?;
                }
            }
            Result::<(), Failure>::Ok(())
        };
        if !*has_ended && let Err(failure) = unmap() {
            self.end_sandbox(&format!(
                "a device's file could not be closed, with {failure},"
            ));
        }
    }
}

/// A program during one of its requests.
struct Entered {
    program: Arc<Program>,
    _gate: ArcRwLockReadGuard<RawRwLock, ()>,
}

impl proxycore::Program for Entered {
    fn id(&self) -> u64 {
        self.program.id
    }

    fn watch(
        &self,
        pages: Range<u64>,
        is_touched: bool,
        on_loss: OnLoss,
    ) -> Result<Watch, Failure> {
        let program = &self.program;
        if !program.pins.lock().are_watched(&pages) {
            program.watch_mappings(&pages, is_touched)?;
        }
        let count = program.sandbox.watches.fetch_add(1, Ordering::Relaxed);
        let pinned = Pinned {
            key: program.pins.lock().add(pages, on_loss),
            program: Arc::clone(program),
        };
        if count >= MAX_WATCHES {
            let reason = format!(
                "a gVisor sandbox can have {MAX_WATCHES} buffers pinned; register fewer, larger ones"
            );
            return Err(Failure::refused(Errno::ENOMEM, reason));
        }
        Ok(Box::new(pinned))
    }

    fn take_unpinned(&self, most: usize) -> Vec<Range<u64>> {
        let unpinned = &mut self.program.pins.lock().unpinned;
        unpinned.drain(..most.min(unpinned.len())).collect()
    }
}

/// One pinned range. Dropping it ends its watch.
struct Pinned {
    program: Arc<Program>,
    key: u64,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.program.pins.lock().remove(self.key);
        self.program.sandbox.watches.fetch_sub(1, Ordering::Relaxed);
    }
}
