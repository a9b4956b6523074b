//! Draws what clients ask of a server: chats that go on, are edited or are sent again, beside other users' requests.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::numbers;
use crate::case::{Batching, Completion, History, Prompt, Request};

const MOST_REQUESTS: u32 = 40;
/// Tokens that one history's answers may hold, beyond the rows of the chunk. Each is a vocabulary's worth of JSON.
const MOST_ANSWERED: u32 = 100;

#[derive(Clone, Copy, PartialEq)]
enum Move {
    GoOn,
    Repeat,
    Edit,
    OtherUser,
    Parallel,
    Several,
    Reuse,
    Cancel,
    Slot,
}

/// Each with the percentage of histories that have it.
const MOVES: [(Move, u32); 9] = [
    (Move::GoOn, 100),
    (Move::Repeat, 60),
    (Move::Edit, 70),
    (Move::OtherUser, 50),
    (Move::Parallel, 50),
    (Move::Several, 35),
    (Move::Reuse, 40),
    (Move::Cancel, 25),
    (Move::Slot, 35),
];

/// `allows_cuts` says that the text itself may be put together by `n_cache_reuse`.
pub fn draw<R: Rng>(batching: Batching, slots: u32, allows_cuts: bool, random: &mut R) -> History {
    let (chunk, first_row) = (batching.chunk, History::first_scored(batching));
    let moves =
        Vec::from_iter(MOVES.iter().filter(|(_, percent)| random.random_ratio(*percent, 100)).map(|(it, _)| *it));
    let mut requests = Vec::new();
    let mut last = Completion::new(Prompt::of_text(first_row), 1);
    let mut answered = 0;
    for _ in 0..numbers::spread(3, MOST_REQUESTS, random) {
        let scored = |random: &mut R| Prompt::of_text(within(first_row + 1, chunk - 1, random));
        let foreign = |random: &mut R| {
            let text = if random.random_ratio(1, 3) { 1 } else { within(1, chunk - 2, random) };
            Prompt { text, draft: numbers::boundary(1, chunk - 1 - text, random), resumed: 0 }
        };
        let predict = if random.random_ratio(1, 3) { 1 } else { numbers::spread(1, 12, random) };
        let (slot, asking) = (random.random_range(0..slots), |prompt| Completion::new(prompt, predict));
        let end = last.prompts[0].end() + last.predict;
        let mut next = match moves.choose(random).copied().unwrap_or(Move::GoOn) {
            Move::GoOn if end < chunk => asking(Prompt::of_text(end + numbers::boundary(1, chunk - end, random) - 1)),
            Move::Repeat => last.clone(),
            Move::Edit if random.random_ratio(1, 3) => asking(Prompt::of_text(within(1, chunk - 1, random))),
            Move::GoOn | Move::Edit => asking(scored(random)),
            Move::OtherUser => asking(foreign(random)),
            Move::Parallel => {
                let prompts = (0..random.random_range(2..=slots + 1)).map(|_| match random.random_range(0..5u32) {
                    0 | 1 => foreign(random),
                    2 => last.prompts[0],
                    _ => scored(random),
                });
                Completion { prompts: prompts.collect(), ..asking(last.prompts[0]) }
            }
            Move::Several => {
                Completion { completions: random.random_range(2..=slots.max(2)), ..asking(scored(random)) }
            }
            // The same tail comes twice, and the second time there is less before it.
            Move::Reuse => {
                let (text, kept) = if allows_cuts { (numbers::boundary(1, chunk / 2, random), 0) } else { (1, 1) };
                let draft = kept + numbers::boundary(1, (chunk - text) / 3, random);
                let resumed = chunk.saturating_sub(text + draft + 2 + predict).max(1);
                let resumed = within(resumed.div_ceil(2), resumed, random);
                let first = Completion::new(Prompt { text, draft, resumed }, 1);
                requests.push(Request::Complete(Completion { slot: Some(slot), ..first }));
                let reuse = numbers::spread(1, resumed, random);
                let resumed =
                    if allows_cuts { (resumed + 1).max(scored(random).text.saturating_sub(text)) } else { resumed + 1 };
                Completion { reuse, slot: Some(slot), ..asking(Prompt { text, draft: kept, resumed }) }
            }
            Move::Cancel => {
                requests.push(Request::Cancel(Completion::new(
                    if slot == 0 { scored(random) } else { foreign(random) },
                    chunk,
                )));
                continue;
            }
            Move::Slot => {
                let other = random.random_range(0..slots);
                let actions = [Request::Save { slot }, Request::Restore { slot: other }, Request::Erase { slot }];
                requests.extend(
                    actions.into_iter().zip([0.6, 0.6, 0.2]).filter(|(_, p)| random.random_bool(*p)).map(|(it, _)| it),
                );
                Completion { slot: Some(other), ..asking(last.prompts[0]) }
            }
        };
        if next.slot.is_none() && next.prompts.len() == 1 && next.completions == 1 && random.random_ratio(1, 5) {
            next.slot = Some(slot);
        }
        answered += next.rows(batching).into_iter().flatten().count() as u32;
        last = next.clone();
        requests.push(Request::Complete(next));
        if answered > MOST_ANSWERED {
            break;
        }
    }
    History { slots, requests }.repaired(batching)
}

/// Often near the far end, where a chat mostly changes.
fn within(least: u32, most: u32, random: &mut impl Rng) -> u32 {
    let most = most.max(least);
    if random.random_bool(0.5) {
        random.random_range(least..=most)
    } else {
        most + 1 - numbers::spread(1, most + 1 - least, random)
    }
}
