//! From the tensors that a build wants at a few shapes, to a formula for each of their axes.
//!
//! A length is a sum of products of dimensions. Doubling each dimension tells which of them an axis depends on, and
//! doubling each set of those gives the terms.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Dimension, Shape};
use crate::target::WantedTensors;

/// By name, each as a formula for every axis.
pub type Formulas = BTreeMap<String, String>;

/// With the lengths as they are.
pub fn constant(tensors: &WantedTensors) -> Formulas {
    tensors.iter().map(|(name, lengths)| (name.clone(), joined(&lengths.map(|it| it.to_string())))).collect()
}

fn joined(axes: &[String]) -> String {
    axes[..=axes.iter().rposition(|axis| axis != "1").unwrap_or(0)].join(",")
}

/// The members whose bits are set.
fn subset(members: &[Dimension], bits: u32) -> Vec<Dimension> {
    members.iter().enumerate().filter(|(place, _)| bits >> place & 1 == 1).map(|(_, member)| *member).collect()
}

/// `plain` is what the build wants at `base`, and `wanted` gives `None` for a shape that it refuses. A dimension that
/// it refuses to double is in no formula.
pub fn fit<E>(
    base: &Shape,
    plain: &WantedTensors,
    free: &[Dimension],
    mut wanted: impl FnMut(&Shape) -> Result<Option<WantedTensors>, E>,
) -> Result<Option<Formulas>, E> {
    let mut doubling = |doubled: &[Dimension]| {
        let shape = base.iter().map(|(it, value)| (*it, if doubled.contains(it) { 2 * value } else { *value }));
        Ok(wanted(&shape.collect())?.filter(|tensors| tensors.keys().eq(plain.keys())))
    };
    let mut known = BTreeMap::from([(Vec::new(), plain.clone())]);
    for dimension in free {
        known.extend(doubling(&[*dimension])?.map(|tensors| (vec![*dimension], tensors)));
    }
    let mut formulas = Formulas::new();
    for (name, lengths) in plain {
        let mut axes = Vec::new();
        for (axis, length) in lengths.iter().enumerate() {
            let moves = |it: &Dimension| known.get(&vec![*it]).is_some_and(|tensors| tensors[name][axis] != *length);
            let followed = Vec::from_iter(free.iter().copied().filter(moves));
            let mut corners = Vec::new();
            for doubled in (0..1 << followed.len()).map(|bits| subset(&followed, bits)) {
                if !known.contains_key(&doubled) {
                    let Some(tensors) = doubling(&doubled)? else { return Ok(None) };
                    known.insert(doubled.clone(), tensors);
                }
                corners.push(known[&doubled][name][axis] as i64);
            }
            axes.push(formula(base, &followed, corners));
        }
        formulas.insert(name.clone(), joined(&axes));
    }
    Ok(Some(formulas))
}

/// `corners` has the length with each set of the dimensions doubled.
fn formula(base: &Shape, followed: &[Dimension], mut corners: Vec<i64>) -> String {
    // Along each dimension in turn, two lengths become an intercept and a slope.
    for bit in (0..followed.len()).map(|place| 1 << place) {
        for low in (0..corners.len()).filter(|corner| corner & bit == 0) {
            let (single, double) = (corners[low], corners[low | bit]);
            (corners[low], corners[low | bit]) = (2 * single - double, double - single);
        }
    }
    let term = |(bits, at_base): (u32, i64)| {
        let factors = subset(followed, bits);
        let product: i64 = factors.iter().map(|factor| i64::from(base[factor])).product();
        let divisor = (1..=product).find(|divisor| at_base * divisor % product == 0).unwrap_or(product);
        let times = Some(at_base * divisor / product).filter(|times| *times != 1 || factors.is_empty());
        let words = times.map(|times| times.to_string()).into_iter().chain(factors.iter().map(Dimension::to_string));
        Vec::from_iter(words).join("*") + &if divisor > 1 { format!("/{divisor}") } else { String::new() }
    };
    Vec::from_iter((0..).zip(corners).filter(|(_, at_base)| *at_base != 0).map(term)).join("+")
}

/// The dimensions that some tensor follows.
pub fn followed(formulas: &Formulas) -> BTreeSet<Dimension> {
    formulas.values().flat_map(|axes| crate::model::dimensions_in(axes)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Dimension::*;

    #[test]
    fn sums_products_and_fractions_are_recovered_and_a_dimension_that_is_refused_stays_constant() {
        let wanted = |shape: &Shape| {
            let [width, heads, size, kernel] = [Width, KvHeads, HeadSize, ConvKernel].map(|it| u64::from(shape[&it]));
            let tensors = [("a", [width, 2 * heads * size + width / 4 + 3, 1, 1]), ("b", [kernel, 1, size / 2, 1])];
            Ok::<_, ()>((kernel == 4).then(|| tensors.map(|(name, lengths)| (name.to_owned(), lengths)).into()))
        };
        let base = Shape::from([(Width, 64), (KvHeads, 2), (HeadSize, 32), (ConvKernel, 4)]);
        let plain = wanted(&base).unwrap().unwrap();
        let formulas = fit(&base, &plain, &[Width, KvHeads, HeadSize, ConvKernel], wanted).unwrap().unwrap();
        assert_eq!(formulas["a"], "width,3+width/4+2*kv_heads*head_size");
        assert_eq!(formulas["b"], "4,1,head_size/2");
    }
}
