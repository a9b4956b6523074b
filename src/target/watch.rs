//! Decides when a child is stuck. It counts the time that the child got, not the time that passed, so a busy machine
//! or a suspended fuzzer never makes a hang.

use std::time::Duration;

use crate::sys::Activity;

/// How often a waiting parent looks at its child.
pub const TICK: Duration = Duration::from_millis(100);

/// How long a piece of work may take: a fixed time, and a multiple of what it should take.
#[derive(Clone, Copy)]
pub struct Allowance {
    seconds: u64,
    times: u32,
    /// A process that waits for a device looks idle.
    may_sleep: bool,
}

impl Allowance {
    pub const CPU: Allowance = Allowance { seconds: 10, times: 20, may_sleep: false };
    /// A tokenizer's time is nearly all in proportion to the text, and varies less than a graph's.
    pub const TOKENIZER: Allowance = Allowance { seconds: 3, times: 2, may_sleep: false };
    pub const TOKENIZER_FINAL: Allowance = Allowance { seconds: 10, times: 8, may_sleep: false };
    /// A device may compile kernels on first use.
    pub const COLD_DEVICE: Allowance = Allowance { seconds: 90, times: 20, may_sleep: true };
    /// For a device that has run already, and compiles nothing as it goes.
    pub const WARM_DEVICE: Allowance = Allowance { seconds: 3, times: 8, may_sleep: true };
    pub const WARM_DEVICE_FINAL: Allowance = Allowance { seconds: 15, times: 20, may_sleep: true };
    /// For a variant of a case that is known to hang. A mistake here is caught when the result is confirmed.
    pub const HASTY: Allowance = Allowance { seconds: 1, times: 2, may_sleep: true };

    pub fn usual(has_gpu: bool) -> Allowance {
        if has_gpu { Allowance::COLD_DEVICE } else { Allowance::CPU }
    }

    fn limit(self, expected: Duration) -> Duration {
        Duration::from_secs(self.seconds).saturating_add(expected.saturating_mul(self.times))
    }
}

const LONGEST_SLEEP: Duration = Duration::from_secs(4);
/// After a call's last pass, llama.cpp may put its outputs in order by comparing each with each.
const SECONDS_PER_PAIR_OF_TOKENS: f64 = 1e-9;

pub struct Watch {
    allowance: Allowance,
    call_limit: Duration,
    pass_limit: Duration,
    busy: Duration,
    /// What `busy` was when an operation last ended, once one has.
    last_operation: Option<Duration>,
    idle: Duration,
    cpu_time: Option<Duration>,
}

impl Watch {
    /// `call` is how long the work should take at the side's own speed, or of a decode, its longest call.
    pub fn new(call: Duration, allowance: Allowance) -> Watch {
        let (limit, zero) = (allowance.limit(call), Duration::ZERO);
        Watch {
            allowance,
            call_limit: limit,
            pass_limit: limit,
            busy: zero,
            last_operation: None,
            idle: zero,
            cpu_time: None,
        }
    }

    /// For work that should take no time, on hardware that isn't known yet.
    pub fn generous() -> Watch {
        Watch::new(Duration::ZERO, Allowance::COLD_DEVICE)
    }

    /// `pass` is how long the longest pass through the model should take.
    pub fn with_pass(self, pass: Duration) -> Watch {
        Watch { pass_limit: self.allowance.limit(pass), ..self }
    }

    /// Allows for the work of a decode call that grows with the square of its tokens, whatever the model. It comes last.
    pub fn with_call_of(self, tokens: u32) -> Watch {
        let ordering = Duration::from_secs_f64(f64::from(tokens).powi(2) / 2.0 * SECONDS_PER_PAIR_OF_TOKENS);
        let longer = |limit: Duration| limit.saturating_add(ordering.saturating_mul(self.allowance.times));
        Watch { call_limit: longer(self.call_limit), pass_limit: longer(self.pass_limit), ..self }
    }

    pub fn call_ended(&mut self) {
        (self.busy, self.idle) = (Duration::ZERO, Duration::ZERO);
        self.last_operation = self.last_operation.and(Some(self.busy));
    }

    pub fn operation_ended(&mut self) {
        (self.last_operation, self.idle) = (Some(self.busy), Duration::ZERO);
    }

    /// Why the child counts as hung, if it does.
    pub fn tick(&mut self, activity: Option<Activity>) -> Option<String> {
        match activity {
            Some(now) => {
                let used = now.cpu_time.saturating_sub(self.cpu_time.replace(now.cpu_time).unwrap_or(now.cpu_time));
                self.busy += used.min(TICK);
                self.idle = if used.is_zero() && !now.waits_for_machine { self.idle + TICK } else { Duration::ZERO };
            }
            // Where the system doesn't tell, allow for a machine that is four times oversubscribed.
            None => self.busy += TICK / 4,
        }
        let (stalled, limit) = match self.last_operation {
            Some(last) => (self.busy - last, self.pass_limit),
            None => (self.busy, self.call_limit),
        };
        if self.busy > self.call_limit || stalled > limit {
            let seconds = if stalled > limit { stalled } else { self.busy }.as_secs();
            Some(format!("still running after {seconds} s of its own time"))
        } else {
            let longest_sleep = if self.allowance.may_sleep { limit } else { LONGEST_SLEEP };
            (self.idle > longest_sleep).then(|| format!("did nothing for {} s", self.idle.as_secs()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks_to_hang(cpu_per_tick: Duration, waits_for_machine: bool) -> Option<u32> {
        let mut watch = Watch::new(Duration::ZERO, Allowance::CPU);
        (1..100_000)
            .find(|tick| watch.tick(Some(Activity { cpu_time: cpu_per_tick * *tick, waits_for_machine })).is_some())
    }

    #[test]
    fn a_child_that_gets_a_tenth_of_a_core_gets_ten_times_as_long() {
        assert_eq!(ticks_to_hang(TICK, true), Some(102));
        assert_eq!(ticks_to_hang(TICK / 10, true), Some(1002));
    }

    #[test]
    fn a_sleeping_child_hangs_and_one_that_waits_for_a_core_or_the_disk_does_not() {
        assert_eq!(ticks_to_hang(Duration::ZERO, false), Some(41));
        assert_eq!(ticks_to_hang(Duration::ZERO, true), None);
    }

    #[test]
    fn a_huge_call_may_take_minutes_after_its_last_pass_and_a_usual_one_may_not() {
        let seconds_to_hang = |tokens: u32| {
            let mut watch = Watch::new(Duration::ZERO, Allowance::CPU).with_pass(Duration::ZERO).with_call_of(tokens);
            watch.operation_ended();
            let is_hung =
                |tick: &u32| watch.tick(Some(Activity { cpu_time: TICK * *tick, waits_for_machine: false })).is_some();
            (1..100_000).find(is_hung).map(|ticks| (TICK * ticks).as_secs())
        };
        assert_eq!([4096, 1 << 18].map(seconds_to_hang), [Some(10), Some(697)]);
    }

    #[test]
    fn a_long_call_hangs_as_soon_as_one_pass_does_and_at_the_latest_at_its_own_limit() {
        let ticks_to_hang = |operations_until: u32| {
            let mut watch = Watch::new(Duration::from_secs(10), Allowance::WARM_DEVICE).with_pass(Duration::ZERO);
            (1..100_000).find(|tick| {
                if *tick <= operations_until {
                    watch.operation_ended();
                }
                watch.tick(Some(Activity { cpu_time: TICK * *tick, waits_for_machine: false })).is_some()
            })
        };
        assert_eq!(ticks_to_hang(100), Some(130));
        assert_eq!([ticks_to_hang(0), ticks_to_hang(u32::MAX)], [Some(832); 2]);
    }
}
