//! Made-up nodes, right and wrong. tests/audit.rs has real ones.

use half::f16;

use super::*;
use crate::model::TensorType;

fn array(shape: [usize; 2], values: Vec<f32>) -> Array<'static> {
    let bytes: Vec<u8> = bytemuck::cast_slice(&values).to_vec();
    Array {
        stored_as: TensorType::F32,
        shape: [shape[0], shape[1], 1, 1],
        strides: [4, 4 * shape[0], bytes.len(), bytes.len()],
        weight: None,
        read: Box::new(move |start, length| bytes[start..][..length].to_vec().into()),
        dequantize: Box::new(|_, _| unreachable!()),
    }
}

fn node(operation: &'static str, inputs: Vec<Array<'static>>, output: Array<'static>) -> Node<'static> {
    Node { operation, inputs, output, parameters: [0; 16], is_coarse: false, seed: 1 }
}

fn excess(operation: &'static str, inputs: Vec<Array<'static>>, output: Array<'static>) -> Option<f64> {
    Checker::default().check(&node(operation, inputs, output)).map(Deviation::excess)
}

/// Of 300 rows of 256 weights with 70 tokens, after `spoil` has had each value with its row and token.
fn product(spoil: impl Fn(f32, usize, usize) -> f32) -> Node<'static> {
    let noise = |salt: u8, count: usize| {
        (0..count).map(|at| (fingerprint(&(salt, at)) % 2001) as f32 / 1000.0 - 1.0).collect::<Vec<_>>()
    };
    let (weights, tokens) = (noise(0, 300 * 256), noise(1, 70 * 256));
    let dot =
        |at: usize| weights[at % 300 * 256..][..256].iter().zip(&tokens[at / 300 * 256..]).map(|(w, x)| w * x).sum();
    let output = (0..300 * 70).map(|at| spoil(dot(at), at % 300, at / 300)).collect();
    node("MUL_MAT", vec![array([256, 300], weights), array([256, 70], tokens)], array([300, 70], output))
}

fn excess_of_product(spoil: impl Fn(f32, usize, usize) -> f32) -> f64 {
    Checker::default().check(&product(spoil)).unwrap().excess()
}

#[test]
fn a_product_summed_in_f32_passes_and_one_that_is_off_by_one_percent_does_not() {
    assert!(excess_of_product(|value, _, _| value) < 0.2);
    assert!(excess_of_product(|value, _, _| value * 1.01) > 50.0);
}

#[test]
fn one_bad_value_in_a_product_is_seen_wherever_it_lies() {
    for place in [(0, 0), (137, 41), (201, 13), (299, 69)] {
        for bad in [|value| value + 0.1, |_| f32::NAN] {
            assert!(
                excess_of_product(|value, row, token| if (row, token) == place { bad(value) } else { value }) > 5.0
            );
        }
    }
}

#[test]
fn a_quantized_zero_may_leave_the_rounding_of_its_offset_behind_and_no_more() {
    let of = |output: f32| {
        let weights = Array {
            stored_as: TensorType::Q8_0,
            shape: [32, 1, 1, 1],
            strides: [34; 4],
            dequantize: Box::new(|_, values| values[0] = 1.0),
            ..array([9, 1], vec![0.0; 9])
        };
        let activations = array([32, 1], (0..32u8).map(|at| f32::from(at % 2)).collect());
        excess("MUL_MAT", vec![weights, activations], array([1, 1], vec![output])).unwrap()
    };
    assert!(of(16.0 * f32::EPSILON) < 1.0 && of(1e-3) > 1.0);
}

#[test]
fn a_device_may_multiply_the_scales_of_q5_1_in_f16_which_only_tiny_weights_feel() {
    let codes = |at: usize| ((at * 7 % 32) as f32, (at * 4 + 3) as f32);
    let excess = |scale: f32, is_coarse: bool, spoil: f32| {
        let step = 1.0 / 256.0;
        let weights = Array {
            stored_as: TensorType::Q5_1,
            shape: [32, 1, 1, 1],
            strides: [24; 4],
            dequantize: Box::new(move |_, values| (0..32).for_each(|at| values[at] = scale * codes(at).0)),
            ..array([6, 1], vec![0.0; 6])
        };
        let activations = array([32, 1], (0..32).map(|at| step * codes(at).1).collect());
        let sum: f32 = (0..32).map(|at| codes(at).0 * codes(at).1).sum();
        let output = array([1, 1], vec![spoil * sum * f16::from_f32(scale * step).to_f32()]);
        let node = Node { is_coarse, ..node("MUL_MAT", vec![weights, activations], output) };
        Checker::default().check(&node).unwrap().excess()
    };
    // The product of the scales is 2.6 of F16's smallest steps, and is kept as 3.
    assert!(excess(4e-5, true, 1.0) < 1.0 && excess(4e-5, false, 1.0) > 1.0 && excess(4e-5, true, 2.0) > 1.0);
    assert!(excess(0.02, true, 1.0) < 1.0 && excess(0.02, true, 1.05) > 1.0);
}

#[test]
fn a_devices_product_over_a_cache_may_round_its_sum_to_f16_after_every_sixteen_terms() {
    let excess = |values: &[f32], spoil: f32| {
        let add = |sum: f16, terms: &[f32]| f16::from_f32(sum.to_f32() + terms.iter().sum::<f32>());
        let sum = values.chunks(16).fold(f16::ZERO, add).to_f32() + spoil;
        let inputs = vec![array([values.len(), 1], values.into()), array([values.len(), 1], vec![1.0; values.len()])];
        let node = Node { is_coarse: true, ..node("MUL_MAT", inputs, array([1, 1], vec![sum])) };
        Checker::default().check(&node).unwrap().excess()
    };
    // The sum is large on its way, and nearly nothing at its end.
    assert!(excess(&[vec![1.06; 4000], vec![-1.0; 4240]].concat(), 0.0) < 1.0);
    assert!(excess(&[1.0, -1.0].repeat(64), 2.0) > 1.0);
    // A tiny sum keeps few bits: two terms may lose four steps of F16, and not five.
    assert!(excess(&[1e-6, 5e-7], 0.0) < 1.0 && excess(&[1e-6, 5e-7], 3e-7) > 1.0);
}

#[test]
fn a_device_may_round_each_weight_and_each_term_to_f16_which_only_tiny_ones_feel() {
    let excess = |weight: f32, activation: f32, is_coarse: bool, spoil: f32| {
        let sum = 256.0 * (f16::from_f32(weight) * f16::from_f32(activation)).to_f32();
        let weights = Array { weight: Some(0), ..array([256, 1], vec![weight; 256]) };
        let inputs = vec![weights, array([256, 1], vec![activation; 256])];
        let node = Node { is_coarse, ..node("MUL_MAT", inputs, array([1, 1], vec![spoil * sum])) };
        Checker::default().check(&node).unwrap().excess()
    };
    // First the weight is 3.4 of F16's smallest steps, and then the term.
    for (weight, activation) in [(2e-7, 64.0), (2e-4, 1e-3)] {
        assert!(excess(weight, activation, true, 1.0) < 1.0 && excess(weight, activation, false, 1.0) > 1.0);
        assert!(excess(weight, activation, true, 2.0) > 1.0);
    }
    assert!(excess(0.02, 0.1, true, 1.0) < 1.0 && excess(0.02, 0.1, true, 1.01) > 1.0);
}

/// Over equal scores to these values. Its output is `spoil` of their mean as an F16 sums it.
fn attention(values: &[f32], spoil: impl Fn(f32) -> f32) -> Node<'static> {
    let halves = |shape: [usize; 2], values: &[f32]| {
        let bytes: Vec<u8> = values.iter().flat_map(|value| f16::from_f32(*value).to_ne_bytes()).collect();
        let strides = [2, 2 * shape[0], bytes.len(), bytes.len()];
        let read = Box::new(move |start: usize, length: usize| bytes[start..][..length].to_vec().into());
        Array { stored_as: TensorType::F16, strides, read, ..array(shape, Vec::new()) }
    };
    let (cells, zeros) = (values.len(), vec![0.0; values.len()]);
    let sum = values.iter().fold(f16::ZERO, |sum, value| sum + f16::from_f32(*value));
    let (keys, values, mask) = (halves([1, cells], &zeros), halves([1, cells], values), halves([cells, 1], &zeros));
    let output = array([1, 1], vec![spoil(sum.to_f32() / cells as f32)]);
    node("FLASH_ATTN_EXT", vec![array([1, 1], vec![0.0]), keys, values, mask], output)
}

fn excess_of_attention(values: &[f32], spoil: impl Fn(f32) -> f32) -> f64 {
    Checker::default().check(&attention(values, spoil)).unwrap().excess()
}

/// An H200 gave this error for a first token, one of whose values was 133 of F16's smallest steps.
#[test]
fn a_devices_attention_may_keep_a_tiny_term_to_eight_steps_of_f16_and_no_worse() {
    let as_cuda = |value: f32| f16::from_f32(value / 8.0).to_f32() / (-2.0793f32).exp();
    let deviation = |steps: f64, is_coarse: bool, spoil: f32| {
        let node = attention(&[(steps * F16_STEP) as f32], |value| spoil * as_cuda(value));
        Checker::default().check(&Node { is_coarse, ..node }).unwrap()
    };
    let seen = deviation(133.0, true, 1.0);
    assert!((seen.error - 0.022_411_6).abs() < 1e-6 && seen.excess() < 1.0, "{}", seen.error);
    assert!(deviation(133.0, false, 1.0).excess() > 1.0 && deviation(133.0, true, 1.1).excess() > 1.0);
    assert!(deviation(1e7, true, 1.0).excess() < 1.0 && deviation(1e7, true, 1.01).excess() > 1.0);
}

#[test]
fn attention_may_lose_the_terms_that_a_sum_in_f16_cannot_take_in_and_no_more() {
    let after_a_large_one = [vec![2048.0], vec![0.99; 171]].concat();
    for values in [&after_a_large_one, &vec![1.0; 4096], &vec![1.24; 600]] {
        assert!(excess_of_attention(values, |mean| mean) < 1.0, "{} cells", values.len());
    }
    assert!(excess_of_attention(&after_a_large_one, |mean| mean * 0.95) > 1.0);
    // Terms that cancel keep the sum small, and so its steps.
    assert!(excess_of_attention(&[1.0, -1.0].repeat(86), |mean| mean + 0.02) > 1.0);
}

#[test]
fn a_norm_is_held_to_its_formula_and_an_unknown_operation_to_nothing() {
    let of = |operation, output: [f32; 2]| {
        excess(operation, vec![array([2, 1], vec![3.0, 4.0])], array([2, 1], output.into()))
    };
    assert!(of("L2_NORM", [0.6, 0.8]).unwrap() < 1.0 && of("L2_NORM", [0.6, 0.801]).unwrap() > 1.0);
    assert_eq!(of("CUMSUM", [3.0, 7.0]), None);
}

#[test]
fn an_operation_with_a_parameter_that_its_declaration_does_not_know_is_not_held_to_it() {
    let mut node = node("SQR", vec![array([1, 1], vec![3.0])], array([1, 1], vec![4.0]));
    assert!(Checker::default().check(&node).unwrap().excess() > 1.0);
    node.parameters[7] = 1;
    assert!(Checker::default().check(&node).is_none());
}

#[test]
fn equal_values_may_be_sorted_either_way_but_no_place_may_come_twice() {
    let is_right = |operation, places: &[f32]| {
        let (row, places) = (array([4, 1], vec![2.0, 1.0, 2.0, 0.0]), array([places.len(), 1], places.into()));
        excess(operation, vec![row], places).unwrap() <= 1.0
    };
    assert!(is_right("ARGSORT", &[3.0, 1.0, 0.0, 2.0]) && is_right("ARGSORT", &[3.0, 1.0, 2.0, 0.0]));
    assert!(!is_right("ARGSORT", &[3.0, 1.0, 2.0, 2.0]) && !is_right("ARGSORT", &[1.0, 3.0, 0.0, 2.0]));
    assert!(is_right("TOP_K", &[2.0, 0.0]) && is_right("TOP_K", &[2.0]));
    assert!(!is_right("TOP_K", &[0.0, 0.0]) && !is_right("TOP_K", &[0.0, 1.0]) && !is_right("TOP_K", &[9.0]));
}

#[test]
fn a_recurrence_is_held_in_its_outputs_and_in_the_state_that_it_leaves() {
    // One head of size 1 over two tokens: the state goes from 2 to 2 * 0.5 + 3 = 4, and then to 4 * 0.5 + 3 = 5.
    let over_tokens = |value| Array { shape: [1, 1, 2, 1], strides: [4, 4, 4, 8], ..array([2, 1], vec![value; 2]) };
    let of = |output: [f32; 3]| {
        let mut inputs: Vec<Array> = [10.0, 0.5, 1.0, 3.0, 0.0, 0.0].map(over_tokens).into();
        inputs.push(array([1, 1], vec![2.0]));
        excess("RWKV_WKV7", inputs, array([1, 3], output.into())).unwrap()
    };
    assert_eq!(of([40.0, 50.0, 5.0]), 0.0);
    assert!(of([40.0, 50.1, 5.0]) > 1.0 && of([40.0, 50.0, 5.01]) > 1.0);
}

#[test]
fn an_operation_without_a_declaration_is_held_to_its_reference() {
    let of = |last: f32| {
        let node = node("CUMSUM", vec![array([2, 1], vec![3.0, 4.0])], array([2, 1], vec![3.0, last]));
        Checker::default().compare(&node, &array([2, 1], vec![3.0, 7.0]), Reference::Cpu).excess()
    };
    assert!(of(7.000_001) < 0.01 && of(7.07) > 1.0 && of(f32::NAN) > 1.0);
}

#[test]
fn an_export_says_where_the_wrong_values_lie() {
    let spoil = |value, row, token| if row == 137 && (16..32).contains(&token) { value + 0.1 } else { value };
    let node = product(spoil);
    let mistakes = Checker::default().mistakes(&node, |checker| assert!(checker.check(&node).is_some())).unwrap();
    assert_eq!((mistakes.map.wrong, mistakes.map.columns, mistakes.map.rows), (16, [137, 137], [16, 31]));
    let regions: Vec<_> = mistakes.map.regions.iter().map(|region| (region.columns, region.rows)).collect();
    assert_eq!(regions, [([136, 139], [16, 31])]);
    assert_eq!((mistakes.expected.len(), mistakes.expected[0].column), (300 * 70, 137));
}
