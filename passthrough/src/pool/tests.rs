//! Tests of the pool's policy, with fake delegates.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use proxycore::policy::{Limits, Resource};
use proxycore::{Budget, Charge, Errno, Failure, Need};
use test_support::wait_until;

use super::{Lease, MAX_PER_PROCESS, Pool, PoolMember, ProcessTable};

/// The user that callers have, unless a test changes it.
const USER: u32 = 1000;

/// A condition of a fake delegate, which tests switch.
#[derive(Default)]
struct Flag(AtomicBool);

impl Flag {
    fn get(&self) -> bool {
        self.0.load(SeqCst)
    }

    fn set(&self, value: bool) {
        self.0.store(value, SeqCst);
    }
}

/// The part of a fake delegate that a test keeps while the pool has the delegate.
#[derive(Default)]
struct FakeTask {
    killed: Flag,
    /// Keeps a killed task from dying, as a call that is stuck in the kernel does.
    stuck: Flag,
    frozen: Flag,
    paging: Flag,
    stale: Flag,
}

struct FakeDelegate {
    task: Arc<FakeTask>,
    user: u32,
    /// A number that only the reuse of a window repeats.
    window: u32,
    _charge: Charge,
}

impl PoolMember for FakeDelegate {
    type Caller = u32;
    type Window = u32;

    fn may_serve(&self, user: &u32) -> bool {
        self.user == *user
    }

    fn has_paging_regions(&self) -> bool {
        self.task.paging.get()
    }

    fn has_stale_descriptors(&self) -> bool {
        self.task.stale.get()
    }

    fn close_stale_descriptors(&mut self) -> Result<(), Failure> {
        if self.is_stalled() {
            return Err(Failure::Needs(Need::Later));
        }
        self.task.stale.set(false);
        Ok(())
    }

    fn is_stalled(&self) -> bool {
        self.task.frozen.get()
    }

    fn has_ended(&self) -> bool {
        self.task.killed.get()
    }

    fn is_dead(&self) -> bool {
        self.has_ended() && !self.task.stuck.get()
    }

    fn kill(&self) {
        self.task.killed.set(true);
    }

    fn into_window(self) -> u32 {
        self.window
    }
}

/// The id of the one process that does not exist.
const GONE: u32 = u32::MAX;

struct AllButGone;

impl ProcessTable for AllButGone {
    fn exists(&self, process: u32) -> bool {
        process != GONE
    }
}

type FakePool = Pool<FakeDelegate>;

fn budget_of(delegates: u64) -> Arc<Budget> {
    Budget::new(Limits([(Resource::Delegates, delegates)].into()))
}

fn new_pool(limit: u64) -> Arc<FakePool> {
    Pool::new(&budget_of(limit), 0, Arc::new(AllButGone))
}

/// Returns the function that makes a fake delegate for `user`.
fn create(user: u32) -> impl FnOnce(Charge, &mut Option<u32>) -> Result<FakeDelegate, Failure> {
    static WINDOWS: AtomicU32 = AtomicU32::new(0);
    move |charge, spare| {
        Ok(FakeDelegate {
            task: Arc::default(),
            user,
            window: spare.take().unwrap_or_else(|| WINDOWS.fetch_add(1, SeqCst)),
            _charge: charge,
        })
    }
}

/// Adds a delegate, which is busy until the result is dropped.
fn add_busy(pool: &FakePool, process: u32) -> Lease<'_, FakeDelegate> {
    let added = pool.grow(process, create(USER)).unwrap();
    added.expect("the process may have another delegate")
}

fn add_idle(pool: &FakePool, process: u32) -> Arc<FakeTask> {
    Arc::clone(&add_busy(pool, process).task)
}

fn asks_for_delegate(pool: &FakePool, process: u32, user: u32) -> bool {
    pool.lease(process, &user).err() == Some(Failure::Needs(Need::Delegate))
}

fn used(pool: &FakePool) -> u64 {
    pool.budget.used(Resource::Delegates)
}

/// Runs `work` on another thread, waits until that sleeps in the pool, and only then drops `busy`.
fn blocks_until_return<T: Send>(
    pool: &FakePool,
    busy: Lease<'_, FakeDelegate>,
    work: impl FnOnce() -> T + Send,
) -> T {
    std::thread::scope(|threads| {
        let thread = threads.spawn(work);
        // `notify_one` says whether a thread was waiting. That thread finds nothing changed, and waits again.
        wait_until("the thread waits", || {
            assert!(!thread.is_finished(), "the thread did not wait");
            pool.returned.notify_one()
        });
        drop(busy);
        thread.join().unwrap()
    })
}

#[test]
fn a_process_grows_only_while_all_its_delegates_are_busy() {
    let pool = new_pool(100);
    assert!(asks_for_delegate(&pool, 1, USER));
    let first = add_idle(&pool, 1);
    let busy = pool.lease(1, &USER).unwrap();
    assert!(Arc::ptr_eq(&busy.task, &first));
    assert!(asks_for_delegate(&pool, 1, USER));
    drop(busy);
    assert!(asks_for_delegate(&pool, 2, USER));
    assert!(Arc::ptr_eq(&pool.lease(1, &USER).unwrap().task, &first));
    assert_eq!(used(&pool), 1);
}

#[test]
fn at_the_limit_per_process_a_call_waits_for_a_delegate() {
    let pool = new_pool(100);
    let mut busy: Vec<_> = (0..MAX_PER_PROCESS).map(|_| add_busy(&pool, 1)).collect();
    assert!(pool.grow(1, create(USER)).unwrap().is_none());
    assert!(asks_for_delegate(&pool, 2, USER));

    let last = busy.pop().unwrap();
    let window = last.window;
    let leased = blocks_until_return(&pool, last, || pool.lease(1, &USER).unwrap().window);
    assert_eq!(leased, window);
    // The idle delegate counts against the limit too.
    assert!(pool.grow(1, create(USER)).unwrap().is_none());
}

#[test]
fn at_the_limit_per_grant_a_process_waits_for_its_own_delegate() {
    let pool = new_pool(2);
    let (other, own) = (add_idle(&pool, 2), add_busy(&pool, 1));
    assert!(pool.grow(1, create(USER)).unwrap().is_none());
    assert!(blocks_until_return(&pool, own, || pool
        .lease(1, &USER)
        .is_ok()));
    assert!(!other.killed.get());
}

#[test]
fn eviction_takes_a_second_delegate_first_and_then_the_least_recently_used() {
    let pool = new_pool(3);
    let oldest = add_idle(&pool, 1);
    let pair = [add_idle(&pool, 2), add_idle(&pool, 2)];
    let killed = || [&oldest, &pair[0], &pair[1]].map(|task| task.killed.get());
    let _third = add_busy(&pool, 3);
    assert_eq!(killed(), [false, true, false]);
    let _fourth = add_busy(&pool, 4);
    assert_eq!(killed(), [true, true, false]);
    assert_eq!(used(&pool), 3);
}

#[test]
fn eviction_waits_for_a_busy_delegate() {
    let pool = new_pool(1);
    let busy = add_busy(&pool, 1);
    let task = Arc::clone(&busy.task);
    blocks_until_return(&pool, busy, || add_idle(&pool, 2));
    assert!(task.killed.get());
}

#[test]
fn the_limit_is_named_if_no_delegate_can_be_evicted() {
    let with_paging = new_pool(1);
    add_idle(&with_paging, 1).paging.set(true);
    let with_minimum = Pool::new(&budget_of(1), 1, Arc::new(AllButGone));
    add_idle(&with_minimum, 1);
    for pool in [with_paging, with_minimum] {
        let failure = pool.grow(2, create(USER)).err().expect("there is no room");
        assert!(failure.to_string().contains("limit 1"), "{failure}");
        assert!(pool.lease(1, &USER).is_ok());
    }
}

#[test]
fn a_process_that_can_clone_no_task_waits_for_the_delegates_that_it_has() {
    let pool = new_pool(100);
    let no_task = || Failure::refused(Errno::EAGAIN, "no task");
    assert_eq!(pool.grow(1, |_, _| Err(no_task())).err(), Some(no_task()));

    let busy = add_busy(&pool, 1);
    assert!(pool.grow(1, |_, _| Err(no_task())).unwrap().is_none());
    // The pause is made to start in the future, so that it cannot run out on a slow machine.
    *pool.state.lock().growth_paused.get_mut(&1).unwrap() += 1000 * super::GROWTH_PAUSE;
    assert!(blocks_until_return(&pool, busy, || pool
        .lease(1, &USER)
        .is_ok()));
    assert_eq!(used(&pool), 1);
}

#[test]
fn a_change_of_credentials_replaces_the_delegate_and_keeps_its_window() {
    let pool = new_pool(100);
    let old = add_idle(&pool, 1);
    let window = pool.lease(1, &USER).unwrap().window;
    assert!(asks_for_delegate(&pool, 1, USER + 1));
    assert!(old.killed.get());
    assert_ne!(add_busy(&pool, 2).window, window);
    pool.grow(1, create(USER + 1)).unwrap();
    assert_eq!(pool.lease(1, &(USER + 1)).unwrap().window, window);
}

#[test]
fn a_delegate_with_paging_regions_survives_a_change_of_credentials_but_not_its_end() {
    let pool = new_pool(100);
    let old = add_idle(&pool, 1);
    old.paging.set(true);
    assert!(asks_for_delegate(&pool, 1, USER + 1));
    assert!(!old.killed.get());
    old.killed.set(true);
    assert!(asks_for_delegate(&pool, 1, USER));
    assert_eq!(used(&pool), 0);
}

#[test]
fn a_window_is_reused_only_after_its_delegate_has_died() {
    let (pool, process) = (new_pool(100), 1);
    let old = add_busy(&pool, process);
    let (task, window) = (Arc::clone(&old.task), old.window);
    task.stuck.set(true);
    task.killed.set(true);
    drop(old);
    assert!(pool.sweep());
    let second = add_busy(&pool, process);
    assert_ne!(second.window, window);

    task.stuck.set(false);
    wait_until("the background sweep frees the window", || {
        !pool.state.lock().spare_windows.is_empty()
    });
    assert_eq!(add_busy(&pool, process).window, window);
}

#[test]
fn a_sweep_retires_ended_delegates_and_has_the_others_close_files() {
    let pool = new_pool(100);
    let [ended, stale, untouched] = [1, 2, 3].map(|process| add_idle(&pool, process));
    ended.killed.set(true);
    stale.stale.set(true);
    assert!(!pool.sweep());
    assert!(!stale.stale.get() && !stale.killed.get() && !untouched.killed.get());
    assert_eq!(used(&pool), 2);
}

#[test]
fn a_frozen_delegate_closes_its_files_once_it_thaws() {
    let pool = new_pool(100);
    let busy = add_busy(&pool, 1);
    let task = Arc::clone(&busy.task);
    task.frozen.set(true);
    task.stale.set(true);
    drop(busy);
    assert!(pool.sweep());
    task.frozen.set(false);
    wait_until("the background sweep closes the file", || !task.stale.get());
    assert!(!task.killed.get());
}

#[test]
fn a_sweep_forgets_the_windows_of_a_process_that_has_gone() {
    let (pool, gone) = (new_pool(100), GONE);
    let window = add_busy(&pool, gone).window;
    pool.lease(gone, &USER).unwrap().kill();
    pool.sweep();
    assert_ne!(add_busy(&pool, gone).window, window);
}

#[test]
fn removing_a_process_waits_for_its_busy_delegates_and_forgets_its_windows() {
    let pool = new_pool(100);
    let (busy, other) = (add_busy(&pool, 1), add_idle(&pool, 2));
    add_idle(&pool, 1);
    blocks_until_return(&pool, busy, || pool.remove_process(1));
    assert_eq!(used(&pool), 1);
    assert!(!other.killed.get() && pool.state.lock().spare_windows.is_empty());
}

#[test]
fn the_doorbells_of_an_ended_ringer_are_rung_unless_its_file_was_closed() {
    let pool = new_pool(6);
    let [running, killed, closed] = [(); 3].map(|()| {
        assert!(pool.has_room_for_ringer());
        let ringer = pool.create_ringer(1, false, create(USER)).unwrap();
        let (task, rung) = (Arc::clone(&ringer.task), Arc::<Flag>::default());
        let flag = Arc::clone(&rung);
        pool.add_ringer(1, ringer, move || flag.set(true));
        (task, rung)
    });
    assert!(!pool.has_room_for_ringer());
    killed.0.killed.set(true);
    closed.0.stale.set(true);
    pool.sweep();
    let outcomes = [running, killed, closed].map(|(task, rung)| (task.killed.get(), rung.get()));
    assert_eq!(outcomes, [(false, false), (true, true), (true, false)]);
}

#[test]
fn a_process_with_few_windows_keeps_one_for_its_delegates() {
    let pool = new_pool(100);
    let process = std::process::id();
    let busy = add_busy(&pool, process);
    let no_room = || Failure::refused(Errno::ENOMEM, "no room");
    assert!(pool.grow(process, |_, _| Err(no_room())).unwrap().is_none());
    drop(busy);
    assert!(pool.create_ringer(process, true, create(USER)).is_ok());

    // Neither a ringer nor a failure takes the window of its last delegate.
    let busy = pool.lease(process, &USER).unwrap();
    let window = busy.window;
    busy.kill();
    drop(busy);
    assert!(pool.create_ringer(process, true, create(USER)).is_err());
    assert_eq!(
        pool.grow(process, |_, _| Err(no_room())).err(),
        Some(no_room())
    );
    assert_eq!(add_busy(&pool, process).window, window);
}
