//! The cases of a corpus that a search runs before it draws any.

use super::Search;
use crate::case::Case;
use crate::store::Cases;
use crate::sys::terminal::note;

pub struct Stored {
    /// This shard's, as they are to be run.
    regressions: Vec<Case>,
    pool: Vec<Case>,
}

impl Stored {
    pub fn new(Cases { regressions, mut pool }: Cases, search: &Search) -> Stored {
        let users_model = search.models.as_ref().map(|[a, _]| a);
        pool.retain(|case| users_model.map_or(case.recipe().is_some(), |model| case.a.model == *model));
        let adopted = regressions.iter().filter(|case| users_model.is_none_or(|model| case.a.model == *model));
        let adopted: Vec<Case> = adopted.filter_map(|case| search.space.adopt_regression(case)).collect();
        if let passed_over @ 1.. = regressions.len() - adopted.len() {
            let all = regressions.len();
            note!(
                "{passed_over} of {all} regression entries need another model, relation or device; `pplfuzz replay` runs them"
            );
        }
        let (shard, shards) = search.shard;
        let mut regressions: Vec<Case> = adopted.into_iter().skip(shard as usize).step_by(shards as usize).collect();
        // A huge text may take the whole of a short run.
        regressions.sort_by_key(|case| case.a.text.len());
        Stored { regressions, pool }
    }

    /// One job's regression entries, and its part of the pool.
    pub fn of_job(&self, job: u32, jobs: u32) -> [Vec<Case>; 2] {
        [&self.regressions, &self.pool]
            .map(|cases| cases.iter().skip(job as usize).step_by(jobs as usize).cloned().collect())
    }
}
