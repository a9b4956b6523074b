//! A few hundred bytes that stand for any number of rows, in any order, and tell how far two such sets lie apart.

use serde::{Deserialize, Serialize};

const BUCKETS: usize = 32;
/// A shorter row may be near zero by chance, and scaling it up would magnify its rounding.
const MIN_SCALED_ROW: usize = 16;

/// A count sketch: each column adds to one bucket, with a sign of its own. Rows are scaled to length one and the
/// logarithms of their lengths kept, since in trained models a few tokens' activations dwarf all the others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sketch {
    buckets: [f64; BUCKETS],
    squares: f64,
    log_lengths: f64,
    /// Sums of hashes: of the rows' lengths, and of the values with their columns.
    layout: u64,
    hash: u64,
    rows: u64,
    infinities: u64,
    has_nan: bool,
}

fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    value ^ value >> 32
}

impl Sketch {
    /// The distance of a tensor from its own negation, and the most that is reported.
    pub const MAX_DISTANCE: f64 = 2.0;

    pub fn add_row(&mut self, row: impl ExactSizeIterator<Item = f32> + Clone) {
        self.rows += 1;
        self.layout = self.layout.wrapping_add(mix(row.len() as u64));
        let squares: f64 = row.clone().filter(|value| value.is_finite()).map(|value| f64::from(value).powi(2)).sum();
        let length = if row.len() >= MIN_SCALED_ROW && squares > 0.0 { squares.sqrt() } else { 1.0 };
        let scale = length.recip();
        self.squares += squares * scale * scale;
        self.log_lengths += length.ln();
        for (column, value) in row.enumerate() {
            let draw = mix(column as u64);
            // Adding zero makes the two zeros one.
            self.hash = self.hash.wrapping_add(mix(draw ^ u64::from((value + 0.0).to_bits())));
            if value.is_finite() {
                let value = f64::from(value) * scale;
                self.buckets[column % BUCKETS] += if draw & 1 == 0 { value } else { -value };
            } else {
                self.infinities += u64::from(value.is_infinite());
                self.has_nan |= value.is_nan();
            }
        }
    }

    pub fn absorb(&mut self, other: &Sketch) {
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, more)| *sum += more);
        self.squares += other.squares;
        self.log_lengths += other.log_lengths;
        self.layout = self.layout.wrapping_add(other.layout);
        self.hash = self.hash.wrapping_add(other.hash);
        self.rows += other.rows;
        self.infinities += other.infinities;
        self.has_nan |= other.has_nan;
    }

    /// An estimate of |a - b| / |a|, which is zero only where no bit differs. `None` unless both hold as many rows of
    /// each length.
    pub fn distance(&self, other: &Sketch) -> Option<f64> {
        if self.rows == 0 || self.layout != other.layout {
            return None;
        }
        if self.has_nan || other.has_nan || self.infinities != other.infinities {
            return Some(Sketch::MAX_DISTANCE);
        }
        if self.hash == other.hash {
            return Some(0.0);
        }
        let apart: f64 = self.buckets.iter().zip(other.buckets).map(|(a, b)| (a - b) * (a - b)).sum();
        let size = self.squares.max(other.squares).max(f64::MIN_POSITIVE);
        let stretch = (self.log_lengths - other.log_lengths) / self.rows as f64;
        Some((apart / size).sqrt().hypot(stretch).clamp(f64::EPSILON, Sketch::MAX_DISTANCE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(row: u64, column: u32, salt: u64) -> f32 {
        (mix(row << 32 | u64::from(column) << 8 | salt) % 2001) as f32 / 1000.0 - 1.0
    }

    fn sketch(rows: impl Iterator<Item = u64>, error: f32) -> Sketch {
        let mut sketch = Sketch::default();
        rows.for_each(|row| sketch.add_row((0..100).map(|at| noise(row, at, 0) + error * noise(row, at, 1))));
        sketch
    }

    #[test]
    fn the_order_and_grouping_of_rows_make_no_difference() {
        let mut halves = sketch((20..50).rev(), 0.0);
        halves.absorb(&sketch(0..20, 0.0));
        assert_eq!(halves.distance(&sketch(0..50, 0.0)), Some(0.0));
    }

    #[test]
    fn the_distance_is_the_relative_error_from_faint_to_gross() {
        for error in [1e-6, 1e-3, 0.3] {
            let ratio = sketch(0..50, 0.0).distance(&sketch(0..50, error)).unwrap() / f64::from(error);
            assert!((0.6..1.5).contains(&ratio), "at {error}, the ratio is {ratio}");
        }
    }

    #[test]
    fn one_huge_row_hides_neither_an_error_in_the_others_nor_a_wrong_scale() {
        let with_huge_row = |mut sketch: Sketch, factor: f32| {
            sketch.add_row((0..100).map(|at| noise(99, at, 0) * factor));
            sketch
        };
        let plain = with_huge_row(sketch(0..9, 0.0), 1e4);
        assert!(plain.distance(&with_huge_row(sketch(0..9, 0.3), 1e4)).unwrap() > 0.1);
        assert!(plain.distance(&with_huge_row(sketch(0..9, 0.0), 2e4)).unwrap() > 0.05);
    }

    #[test]
    fn different_numbers_of_rows_are_not_compared() {
        assert_eq!(sketch(0..50, 0.0).distance(&sketch(0..49, 0.0)), None);
    }
}
