//! One gVisor program whose host process is known (it is *attached*), and the thread that keeps its pinned pages from
//! reaching another program.
//!
//! The sentry, gVisor's kernel, does not know that a device has pinned a page. It may free the page, or move
//! the program to a copy. But it always first unmaps the page from the stub, the host process that runs the
//! program. A userfaultfd reports that, and blocks the sentry until the report is read. So the program's monitor
//! thread unpins whatever was lost, and only then reads the report.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use broker::message::Request;
use common::task::{Task, pid};
use parking_lot::{ArcRwLockReadGuard, Mutex, RawRwLock, RwLock};
use proxycore::{Errno, Failure, Loss, Need, OnLoss, Token, Watch};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::process::{PidfdFlags, pidfd_open};

use super::pins::Pins;
use super::{GvisorSandbox, MAX_WATCHES};
use crate::delegate::Stub;
use crate::error::cannot;
use crate::maps::{Vma, file_id, holes, overlapping};
use crate::shared_file::Mapper;
use crate::sys::memory::SharedWords;
use crate::sys::userfault::Userfault;

/// A program whose stub the parser (this process) has found. It lasts until the program exits or executes another.
pub(crate) struct AttachedProgram {
    id: u64,
    /// The host process that runs the program.
    pub stub: Stub,
    sandbox: Arc<GvisorSandbox>,
    sentry: Task,
    userfault: Userfault,
    /// Pages that we mapped in the stub for the first delegate, the task that makes the program's verbs calls. The
    /// sentry unmaps them when the program ends and at no other time, so a report for them announces the end.
    sentinel: Range<u64>,
    /// Those pages, as this process has them. The program's slots lie at their end. A call whose outputs reached that far
    /// could spoil only what the program can write anyway.
    outputs: Arc<SharedWords<AtomicU32>>,
    /// Locked for reading during each of the program's requests, and for writing while a report is handled.
    /// So no report is handled between the start of a watch and the recording of what was pinned.
    request_lock: Arc<RwLock<()>>,
    /// Whether the program has ended. It is locked for reading while one of this program's delegates works
    /// for another program's request. `request_lock` could deadlock there; this lock's writer waits for no request.
    has_ended: RwLock<bool>,
    token: Mutex<Option<Token>>,
    pins: Mutex<Pins>,
}

impl AttachedProgram {
    /// Makes the program's first delegate, and starts its monitor thread.
    pub fn start(
        sandbox: &Arc<GvisorSandbox>,
        id: u64,
        sentry: Task,
        stub: Stub,
        userfault: Userfault,
    ) -> Result<Arc<AttachedProgram>, Failure> {
        let (sentinel, outputs) = sandbox
            .delegates
            .in_stub(&stub, |delegate| Ok(delegate.outputs()))?;
        let program = Arc::new(AttachedProgram {
            id,
            stub,
            sandbox: Arc::clone(sandbox),
            sentry,
            userfault,
            sentinel,
            outputs,
            request_lock: Arc::default(),
            has_ended: RwLock::new(false),
            token: Mutex::default(),
            pins: Mutex::default(),
        });
        // The thread registers the sentinel itself: a report that nobody read would block the sentry for good.
        let (ready, is_ready) = mpsc::sync_channel(1);
        let started = common::threads::small_thread("pins", 256).spawn({
            let program = Arc::clone(&program);
            move || program.monitor(&ready)
        });
        let started = started.and_then(|_| is_ready.recv().map_err(std::io::Error::other)?);
        if let Err(error) = started {
            (sandbox.delegates.pool).remove_process(program.stub.thread.process);
            return Err(cannot("watch a stub's memory")(error));
        }
        Ok(program)
    }

    /// Whether the program has ended. While it is ending, this waits until its delegates have gone.
    pub fn has_ended(&self) -> bool {
        *self.has_ended.read()
    }

    /// Lets requests name the program by `token`, in place of any earlier token. `is_proven` must confirm that the stub
    /// still has the mapping of the marker file that proves the token to be its own. It runs while the program cannot
    /// end.
    pub fn set_token(
        self: &Arc<Self>,
        token: Token,
        is_proven: impl FnOnce() -> bool,
    ) -> Result<(), Failure> {
        let _request_lock = self.request_lock.read();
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

    /// Starts a request of the program, unless it has ended. No report is handled until the result is dropped.
    pub fn enter(self: Arc<Self>) -> Option<Box<dyn proxycore::Program>> {
        let _request_lock = self.request_lock.read_arc();
        (!self.has_ended()).then(|| {
            Box::new(ProgramGuard {
                program: self,
                _request_lock,
            }) as _
        })
    }

    /// Registers the mappings that hold `pages` with the userfaultfd.
    ///
    /// The sentry maps pages into the stub lazily. This fails with [`Need::Memory`] if the program should touch
    /// them and try again. `is_touched` says that it has just done so.
    fn watch_mappings(&self, pages: &Range<u64>, is_touched: bool) -> Result<(), Failure> {
        let is_own = pages.end <= self.stub.reserved.start;
        let all = self
            .stub
            .mappings()
            .map_err(cannot("read a stub's mappings"))?;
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

    /// Runs the monitor thread, which handles reports until the program ends. It first sends on `ready` whether
    /// it could register the sentinel.
    fn monitor(&self, ready: &mpsc::SyncSender<std::io::Result<()>>) {
        let registered = pid(self.stub.thread.process).and_then(|process| {
            let stub = pidfd_open(process, PidfdFlags::empty())?;
            self.userfault.register(&self.sentinel)?;
            Ok(stub)
        });
        let stub = match registered {
            Ok(stub) => stub,
            Err(error) => return drop(ready.send(Err(error))),
        };
        let _ = ready.send(Ok(()));
        loop {
            let mut polled = [
                PollFd::new(&self.userfault.0, PollFlags::IN),
                PollFd::new(&stub, PollFlags::IN),
            ];
            if poll(&mut polled, None).is_err() {
                continue;
            }
            let has_died = !polled[1].revents().is_empty();
            if has_died {
                self.kill_sandbox("a stub process of the sandbox died");
            }
            let _request_lock = self.request_lock.write();
            let is_running = self.handle_report(has_died);
            self.userfault.acknowledge();
            if !is_running {
                return;
            }
        }
    }

    /// Unpins what the program has lost, and returns whether it is still running. `has_died` is true if the
    /// stub process has died.
    fn handle_report(&self, has_died: bool) -> bool {
        // Mappings that cannot be read count as gone, which unpins everything.
        let now = self.stub.mappings().unwrap_or_default();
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
            self.kill_sandbox("the worker could not go on watching a program's memory");
        }
        true
    }

    /// Forgets the program, and clears its mappings and delegates out of the stub, which the sentry will reuse.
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
        (self.sandbox.delegates.pool).remove_process(self.stub.thread.process);
    }

    /// Unmaps pages from the stub. If the sandbox is frozen, this waits for it to thaw, with no timeout.
    fn unmap(&self, pages: &Range<u64>) -> Result<(), Failure> {
        loop {
            match self
                .sandbox
                .delegates
                .in_stub(&self.stub, |delegate| delegate.unmap(pages))
            {
                Err(Failure::Needs(Need::Later)) => std::thread::sleep(Duration::from_millis(50)),
                result => return result,
            }
        }
    }

    /// Kills the sentry if the program has pinned pages, since it could now give them to another program without
    /// a report. `cause` starts the logged message.
    fn kill_sandbox(&self, cause: &str) {
        if self.sentry.is_dying() || self.pins.lock().is_empty() {
            return;
        }
        let _ = self.sandbox.delegates.broker.ask(Request::KillSentry {
            task: self.stub.thread.tid,
        });
        (self.sandbox.config.warn)(&format!(
            "{cause} while a device could reach that memory, so the sandbox was ended"
        ));
    }
}

impl Mapper for AttachedProgram {
    /// Finds the file's mappings by mount id: all opens of a node share its inode, but each has a mount of its own.
    fn unmap_file(&self, file: BorrowedFd<'_>) {
        let has_ended = self.has_ended.read();
        let mount_of = |pages: &Range<u64>| {
            let request = Request::FileOfMapping {
                task: self.stub.thread.tid,
                start: pages.start,
                end: pages.end,
            };
            self.sandbox
                .delegates
                .broker
                .ask(request)
                .map(|reply| reply.values[2])
        };
        let unmap = || {
            let failed = cannot("find a file's mappings");
            let id = file_id(file).map_err(&failed)?;
            let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID);
            let mount = status.map_err(|error| failed(error.into()))?.stx_mnt_id;
            for vma in self.stub.mappings().map_err(&failed)? {
                if vma.file == id && mount_of(&vma.pages) == Ok(mount) {
                    self.unmap(&vma.pages)?;
                }
            }
            Result::<(), Failure>::Ok(())
        };
        if !*has_ended && let Err(failure) = unmap() {
            self.kill_sandbox(&format!(
                "a device's file could not be closed, with {failure},"
            ));
        }
    }
}

/// A program during one of its requests. It holds off the handling of reports.
struct ProgramGuard {
    program: Arc<AttachedProgram>,
    _request_lock: ArcRwLockReadGuard<RawRwLock, ()>,
}

impl proxycore::Program for ProgramGuard {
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
        let pinned = PinnedRange {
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

    fn shared_memory(&self) -> (u64, &[AtomicU32]) {
        const LEN: usize = abi::tunnel::SLOTS * abi::tunnel::SLOT_LEN;
        let AttachedProgram {
            sentinel, outputs, ..
        } = &*self.program;
        (
            sentinel.end - LEN as u64,
            &outputs[outputs.len() - LEN / 4..],
        )
    }
}

/// One pinned range. Dropping it ends its watch.
struct PinnedRange {
    program: Arc<AttachedProgram>,
    key: u64,
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        self.program.pins.lock().remove(self.key);
        self.program.sandbox.watches.fetch_sub(1, Ordering::Relaxed);
    }
}
