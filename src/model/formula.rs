//! The little language of blueprints: sums of products of dimensions, and GGUF values that are written with them.

use super::error::excerpt;
use super::gguf::Item;
use super::{Dimension, Shape, Value};

/// llama.cpp's own limits.
const MOST_AXES: usize = 4;
const MOST_LAYERS: u32 = 512;

/// Such as `2*kv_heads*head_size+width/4`. Each term is worked out from left to right.
#[derive(Clone, Copy)]
pub struct Formula<'a>(pub &'a str);

impl Formula<'_> {
    pub fn at(self, shape: &Shape) -> Result<u32, String> {
        let factor = |word: &str| {
            let named = || Dimension::ALL.iter().find(|dimension| dimension.name() == word);
            word.parse::<i64>().ok().or_else(|| shape.get(named()?).map(|value| i64::from(*value)))
        };
        let term = |term: &str| {
            let mut parts = term.split('/');
            let product = parts.next()?.split('*').try_fold(1i64, |all, word| all.checked_mul(factor(word)?))?;
            parts.try_fold(product, |all, divisor| all.checked_div(factor(divisor)?))
        };
        let sum = self.0.split('+').try_fold(0i64, |sum, each| sum.checked_add(term(each)?));
        sum.and_then(|sum| sum.try_into().ok()).ok_or_else(|| format!("has {:?}, which is no count", excerpt(self.0)))
    }
}

/// The dimensions that a formula, a list of them or a setting names.
pub fn dimensions_in(text: &str) -> impl Iterator<Item = Dimension> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter_map(|word| Dimension::ALL.iter().copied().find(|dimension| dimension.name() == word))
}

/// A tensor's lengths, from formulas with commas between them.
pub(super) fn axes(formulas: &str, shape: &Shape) -> Result<Vec<u64>, String> {
    let lengths = formulas.split(',').map(|it| Formula(it).at(shape).map(u64::from)).collect::<Result<Vec<_>, _>>()?;
    if lengths.len() > MOST_AXES || lengths.contains(&0) { Err("has an impossible shape".into()) } else { Ok(lengths) }
}

/// From `TYPE:VALUE`. `TYPE[]` takes a list, and `TYPE[layers]` one that repeats over the layers.
pub fn value(setting: &str, shape: &Shape, layers: u32) -> Result<Value, String> {
    let (kind, text) = setting.split_once(':').ok_or("is not written as TYPE:VALUE")?;
    let (kind, items, is_list) = match (kind.strip_suffix("[]"), kind.strip_suffix("[layers]")) {
        (Some(kind), _) => (kind, Vec::from_iter(text.split(',')), true),
        (_, Some(kind)) => (kind, text.split(',').cycle().take(layers.min(MOST_LAYERS) as usize).collect(), true),
        _ => (kind, vec![text], false),
    };
    let count = |item: &str| Formula(item).at(shape);
    let mistaken = |item: &str| format!("has {:?}, which is no {kind}", excerpt(item));
    let list = match kind {
        "u32" => list(&items, count),
        "i32" => list(&items, |item| item.parse::<i32>().or_else(|_| count(item).map(|count| count as i32))),
        "u64" => list(&items, |item| item.parse::<u64>().or_else(|_| count(item).map(u64::from))),
        "f32" => list(&items, |item| item.parse::<f32>().map_err(|_| mistaken(item))),
        "bool" => list(&items, |item| item.parse::<bool>().map_err(|_| mistaken(item))),
        "str" => list(&items, |item| Ok(item.to_owned())),
        _ => Err(format!("has the type {:?}; use u32, i32, u64, f32, bool or str", excerpt(kind))),
    }?;
    Ok(Value { length: list.length.filter(|_| is_list), ..list })
}

fn list<T: Item>(items: &[&str], item: impl Fn(&str) -> Result<T, String>) -> Result<Value, String> {
    Ok(Value::array(items.iter().map(|text| item(text)).collect::<Result<Vec<T>, _>>()?))
}
