//! The time by which searches, shrinks and their limits go. Tests use a clock that moves only when it is told to.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::interrupt;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Clock {
    /// `None` for the system's clock.
    manual: Option<Arc<Mutex<Instant>>>,
}

impl Clock {
    pub fn now(&self) -> Instant {
        self.manual.as_ref().map_or_else(Instant::now, |now| *now.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn since(&self, start: Instant) -> Duration {
        self.now().saturating_duration_since(start)
    }

    pub fn at(&self, at: Instant) -> Deadline {
        Deadline { clock: self.clone(), at }
    }

    pub fn after(&self, time: Duration) -> Deadline {
        self.at(self.now() + time)
    }
}

#[cfg(test)]
impl Clock {
    pub fn manual() -> Clock {
        Clock { manual: Some(Arc::new(Mutex::new(Instant::now()))) }
    }

    pub fn advance(&self, time: Duration) {
        *self.manual.as_ref().expect("a manual clock").lock().unwrap() += time;
    }
}

#[derive(Clone, Debug)]
pub struct Deadline {
    clock: Clock,
    at: Instant,
}

thread_local! {
    /// The earliest deadline that this thread's work runs under.
    static ENFORCED: RefCell<Option<Deadline>> = const { RefCell::new(None) };
}

pub(super) fn is_overdue() -> bool {
    ENFORCED.with_borrow(|deadline| deadline.as_ref().is_some_and(Deadline::has_passed))
}

impl Deadline {
    pub fn left(&self) -> Duration {
        self.at.saturating_duration_since(self.clock.now())
    }

    pub fn has_passed(&self) -> bool {
        self.left().is_zero()
    }

    /// Interrupts `work` at the deadline, even in the middle of a run, and gives `None` then.
    pub fn enforce<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let outer = ENFORCED.take();
        ENFORCED.set(outer.iter().chain([self]).min_by_key(|deadline| deadline.at).cloned());
        let result = work();
        ENFORCED.set(outer);
        match result {
            Err(Error::Interrupted) => interrupt::check().map(|()| None),
            other => other.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inner_deadline_ends_only_its_own_work_and_an_outer_one_ends_both() {
        let clock = Clock::manual();
        let work = |seconds| {
            clock.advance(Duration::from_secs(seconds));
            interrupt::check()
        };
        let nested = |seconds| {
            let [inner, outer] = [2, 5].map(|limit| clock.after(Duration::from_secs(limit)));
            outer.enforce(|| inner.enforce(|| work(seconds))).unwrap()
        };
        assert_eq!([1, 3, 6].map(nested), [Some(Some(())), Some(None), None]);
    }
}
