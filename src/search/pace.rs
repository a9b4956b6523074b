//! How the time that cases really take compares with `cost`'s estimates.

/// One case's time.
#[derive(Clone, Copy)]
pub struct Lap {
    pub estimate: f64,
    pub seconds: f64,
    /// It was skipped, or a side failed.
    pub ended_early: bool,
}

impl Lap {
    #[cfg(test)]
    pub fn whole(estimate: f64, seconds: f64) -> Lap {
        Lap { estimate, seconds, ended_early: false }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Pace {
    estimated: f64,
    measured: f64,
}

impl Pace {
    /// Seconds taken for each second of estimate, once a case has shown that.
    pub fn ratio(self) -> Option<f64> {
        (self.estimated > 0.0).then(|| self.measured / self.estimated)
    }

    /// A case that ended early can prove the build slower than the `assumed` ratio, but never faster. Otherwise one costly
    /// case that is refused at once would make the next ones look hundreds of times as cheap as they are.
    pub fn note(&mut self, Lap { estimate, seconds, ended_early }: Lap, assumed: f64) {
        if !ended_early || seconds > estimate * assumed {
            self.estimated += estimate;
            self.measured += seconds;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_ended_early_can_only_slow_the_pace() {
        let mut pace = Pace::default();
        pace.note(Lap { estimate: 30.0, seconds: 0.02, ended_early: true }, 1.0);
        assert_eq!(pace.ratio(), None);
        pace.note(Lap::whole(1.0, 0.5), 1.0);
        assert_eq!(pace.ratio(), Some(0.5));
        pace.note(Lap { estimate: 1.0, seconds: 3.5, ended_early: true }, 0.5);
        assert_eq!(pace.ratio(), Some(2.0));
    }
}
