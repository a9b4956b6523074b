//! Made-up nodes, right and wrong. tests/audit.rs has real ones.

use super::*;

fn array(shape: [usize; 2], values: Vec<f32>) -> Array<'static> {
    let bytes: Vec<u8> = bytemuck::cast_slice(&values).to_vec();
    Array {
        stored_as: TensorType::F32,
        shape: [shape[0], shape[1], 1, 1],
        strides: [4, 4 * shape[0], bytes.len(), bytes.len()],
        weight: None,
        read: Box::new(move |start, length| bytes[start..][..length].to_vec()),
        dequantize: Box::new(|_, _| unreachable!()),
    }
}

fn excess(operation: &str, inputs: Vec<Array>, output: Array) -> Option<f64> {
    let node = Node { operation, inputs, output, parameters: [0; 16], is_coarse: false, seed: 1 };
    check(&node, &mut Projections::default()).map(Deviation::excess)
}

/// Of 300 rows of 256 weights with 70 tokens, after `spoil` has had each value with its row and token.
fn excess_of_product(spoil: impl Fn(f32, usize, usize) -> f32) -> f64 {
    let noise = |salt: u8, count: usize| {
        (0..count).map(|at| (fingerprint(&(salt, at)) % 2001) as f32 / 1000.0 - 1.0).collect::<Vec<_>>()
    };
    let (weights, tokens) = (noise(0, 300 * 256), noise(1, 70 * 256));
    let dot =
        |at: usize| weights[at % 300 * 256..][..256].iter().zip(&tokens[at / 300 * 256..]).map(|(w, x)| w * x).sum();
    let output = (0..300 * 70).map(|at| spoil(dot(at), at % 300, at / 300)).collect();
    excess("MUL_MAT", vec![array([256, 300], weights), array([256, 70], tokens)], array([300, 70], output)).unwrap()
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
fn a_norm_is_held_to_its_formula_and_an_unknown_operation_to_nothing() {
    let of = |operation, output: [f32; 2]| {
        excess(operation, vec![array([2, 1], vec![3.0, 4.0])], array([2, 1], output.into()))
    };
    assert!(of("L2_NORM", [0.6, 0.8]).unwrap() < 1.0 && of("L2_NORM", [0.6, 0.801]).unwrap() > 1.0);
    assert_eq!(of("ARGSORT", [0.0, 1.0]), None);
}
