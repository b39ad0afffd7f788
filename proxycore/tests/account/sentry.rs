//! A fake of the sentry, gVisor's kernel, which calls the watchers of pages before it takes those
//! away.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use proxycore::{Loss, OnLoss, Watch};

#[derive(Clone, Default)]
pub struct FakeSentry(Arc<Mutex<Vec<WatchedPages>>>);

/// One watch, which may have ended.
struct WatchedPages {
    pages: Range<u64>,
    /// The callback. The watch's guard owns it, so it is gone once the watch has ended.
    on_loss: Weak<OnLoss>,
}

impl FakeSentry {
    pub fn watch(&self, pages: Range<u64>, on_loss: OnLoss) -> Watch {
        let watch = Arc::new(on_loss);
        let on_loss = Arc::downgrade(&watch);
        self.0.lock().push(WatchedPages { pages, on_loss });
        Box::new(watch)
    }

    /// The ranges whose watch has not ended.
    pub fn watched(&self) -> Vec<Range<u64>> {
        let all = self.0.lock();
        let live = all.iter().filter(|it| it.on_loss.strong_count() > 0);
        live.map(|it| it.pages.clone()).collect()
    }

    /// Reports the loss of the page at `address` to every watch that covers it.
    pub fn unmap(&self, address: u64) {
        let all = self.0.lock();
        let hit = all.iter().filter(|it| it.pages.contains(&address));
        let hit: Vec<_> = hit.filter_map(|it| it.on_loss.upgrade()).collect();
        drop(all);
        hit.iter().for_each(|on_loss| on_loss(Loss::Unmapped));
    }
}
