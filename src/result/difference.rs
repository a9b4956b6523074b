//! How two runs' logits differ, position by position and in sum.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Scores;
use super::noise::Level;
use super::scores::UNNAMED;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// From 1, as llama-perplexity counts them.
    pub chunk: u32,
    /// From 0, within the chunk.
    pub position: u32,
}

impl Position {
    pub fn of_row(scores: &Scores, row: usize) -> Position {
        let (chunk, position) = scores.locate(row);
        Position { chunk: chunk + 1, position }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "chunk {}, position {}", self.chunk, self.position)
    }
}

/// The scored rows that should have seen the same tokens in both runs.
pub fn comparable_rows(a: &Scores, b: &Scores) -> Vec<usize> {
    (0..a.rows.len().min(b.rows.len()))
        .filter(|row| a.names[*row] == b.names[*row] && a.names[*row] != UNNAMED)
        .collect()
}

/// One compared row.
#[derive(Clone, Copy, Debug)]
pub struct RowDifference {
    pub row: usize,
    /// KL and the largest logit difference. `None` where the row differs but wasn't kept, or isn't finite.
    pub size: Option<(f64, f32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub struct Difference {
    /// Positions compared, those among them where a bit differs, and those that the KL figures cover.
    pub compared: usize,
    pub differing: usize,
    pub measured: usize,
    pub first: Option<Position>,
    pub worst: Option<Position>,
    pub top1_flips: usize,
    pub mean_kl: f64,
    pub median_kl: f64,
    pub worst_kl: f64,
    pub max_logit_difference: f32,
    /// KL at each scored position, chunk after chunk; `None` where it wasn't compared or measured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kl_by_position: Vec<Option<f32>>,
}

impl Difference {
    pub fn new(a: &Scores, b: &Scores, rows: &[RowDifference]) -> Difference {
        let differing = || rows.iter().map(|each| each.row).filter(|&row| a.rows[row].hash != b.rows[row].hash);
        let sizes = || rows.iter().filter_map(|each| Some((each.row, each.size?)));
        let kls: Vec<f64> = sizes().map(|(_, (kl, _))| kl).collect();
        let worst = sizes().filter(|(_, (kl, _))| *kl > 0.0).max_by(|x, y| x.1.0.total_cmp(&y.1.0));
        let mut kl_by_position = vec![None; a.rows.len()];
        sizes().for_each(|(row, (kl, _))| kl_by_position[row] = Some(kl as f32));
        let level = Level::of(kls.clone());
        Difference {
            compared: rows.len(),
            differing: differing().count(),
            measured: kls.len(),
            first: differing().next().map(|row| Position::of_row(a, row)),
            worst: worst.map(|(row, _)| Position::of_row(a, row)),
            top1_flips: differing().filter(|&row| a.rows[row].top_token != b.rows[row].top_token).count(),
            mean_kl: kls.iter().fold(0.0, |sum, kl| sum + kl) / kls.len().max(1) as f64,
            median_kl: level.median,
            worst_kl: level.worst,
            max_logit_difference: sizes().map(|(_, (_, gap))| gap).fold(0.0, f32::max),
            kl_by_position,
        }
    }

    pub fn level(&self) -> Level {
        Level { median: self.median_kl, worst: self.worst_kl }
    }

    /// The level of what both differences show: at each position, the smaller KL.
    pub fn common_with(&self, others: &[Difference]) -> Level {
        let smallest = |(row, kl): (usize, &Option<f32>)| {
            let others = others.iter().filter_map(|other| *other.kl_by_position.get(row)?);
            Some(f64::from(others.fold((*kl)?, f32::min)))
        };
        Level::of(self.kl_by_position.iter().enumerate().filter_map(smallest).collect())
    }
}
