//! The pass that simplifies each request to a server.

use super::Shrinker;
use super::route::with_route;
use crate::case::{Case, History, Request};
use crate::error::Result;

fn edited(case: &Case, edit: impl FnOnce(&mut History)) -> Case {
    let mut route = case.b.route.clone();
    route.history.as_mut().map(edit);
    with_route(case, route.repaired(case.b.batching()))
}

pub fn simpler_requests(shrinker: &mut Shrinker) -> Result<()> {
    let Some(slots) = shrinker.best.b.route.history.as_ref().map(|history| history.slots) else { return Ok(()) };
    shrinker.descend(1, slots, |best, slots| vec![edited(best, |history| history.slots = slots)])?;
    let mut index = 0;
    while let Some(request) = shrinker.best.b.route.history.as_ref().and_then(|history| history.requests.get(index)) {
        let simpler = request.completion().into_iter().flat_map(|completion| completion.simpler());
        let of_its_kind = if matches!(request, Request::Cancel(_)) { Request::Cancel } else { Request::Complete };
        let candidates = simpler.map(|it| edited(&shrinker.best, |history| history.requests[index] = of_its_kind(it)));
        index += usize::from(!shrinker.attempt_any(Vec::from_iter(candidates))?);
    }
    Ok(())
}
