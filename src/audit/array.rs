//! A tensor's values, wherever its bytes lie.

use std::borrow::Cow;

use bytemuck::{Pod, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::model::TensorType;

/// A row's place in the three outer dimensions.
pub type RowIndex = [usize; 3];
type Read<'a> = dyn Fn(usize, usize) -> Cow<'a, [u8]> + 'a;
type Dequantize<'a> = dyn Fn(&[u8], &mut [f32]) + 'a;

pub struct Array<'a> {
    pub stored_as: TensorType,
    pub shape: [usize; 4],
    /// In bytes.
    pub strides: [usize; 4],
    /// A name for a weight, whose values never change.
    pub weight: Option<u64>,
    /// From an offset and a length to those bytes.
    pub read: Box<Read<'a>>,
    pub dequantize: Box<Dequantize<'a>>,
}

impl Array<'_> {
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn index_of(&self, row: usize) -> RowIndex {
        let [_, first, second, _] = self.shape;
        [row % first, row / first % second, row / first / second]
    }

    pub fn row_at(&self, [first, second, third]: RowIndex) -> usize {
        first + self.shape[1] * (second + self.shape[2] * third)
    }

    /// In bytes. Where it has fewer rows than `index` asks for, they repeat.
    pub fn start_of(&self, index: RowIndex) -> usize {
        let along = |axis: usize| match (index[axis], self.shape[axis + 1]) {
            (place, length) if place < length => place,
            (place, length) => place % length,
        };
        (0..3).map(|axis| along(axis) * self.strides[axis + 1]).sum()
    }

    pub fn row(&self, index: RowIndex) -> Vec<f64> {
        self.run_of(self.start_of(index), self.shape[0])
    }

    /// One value of a row.
    pub fn at(&self, index: RowIndex, column: usize) -> f64 {
        assert!(column < self.shape[0]);
        match self.stored_as.block {
            1 => self.one(self.start_of(index) + column * self.strides[0]),
            _ => self.row(index)[column],
        }
    }

    /// The value that starts at this byte.
    pub fn one(&self, start: usize) -> f64 {
        match self.stored_as.id {
            id if id == TensorType::F32.id => pod_read_unaligned::<f32>(&(self.read)(start, 4)).into(),
            id if id == TensorType::I32.id => pod_read_unaligned::<i32>(&(self.read)(start, 4)).into(),
            _ => self.run_of(start, 1)[0],
        }
    }

    /// Values by their place in memory, for a tensor without gaps whose shape says little.
    pub fn flat(&self, first: usize, length: usize) -> Vec<f64> {
        self.run_of(first * self.strides[0], length)
    }

    /// `count` rows of one plane, end to end.
    pub fn rows_from(&self, [first, second, third]: RowIndex, count: usize) -> Vec<f64> {
        match self.strides[1] == self.shape[0] / self.stored_as.block as usize * self.strides[0] {
            true => self.run_of(self.start_of([first, second, third]), count * self.shape[0]),
            false => (first..first + count).map(|row| self.row([row, second, third])).collect::<Vec<_>>().concat(),
        }
    }

    fn run_of(&self, start: usize, length: usize) -> Vec<f64> {
        let (stride, width) = (self.strides[0], self.stored_as.bytes as usize);
        let bytes = (self.read)(start, (length / self.stored_as.block as usize - 1) * stride + width);
        match self.stored_as.id {
            _ if self.stored_as.is_coded() => {
                let mut values = vec![0.0; length];
                (self.dequantize)(&bytes, &mut values);
                values.into_iter().map(f64::from).collect()
            }
            id if id == TensorType::F16.id => {
                let mut values = vec![0.0; length];
                items(&bytes, stride, f16::from_bits).convert_to_f32_slice(&mut values);
                values.into_iter().map(f64::from).collect()
            }
            id if id == TensorType::BF16.id => items(&bytes, stride, |bits| bf16::from_bits(bits).to_f32().into()),
            id if id == TensorType::I32.id => items::<i32, _>(&bytes, stride, f64::from),
            id if id == TensorType::I64.id => items(&bytes, stride, |item: i64| item as f64),
            _ => items::<f32, _>(&bytes, stride, f64::from),
        }
    }

    /// Whether [`Self::row`] can read it.
    pub fn is_readable(stored_as: TensorType) -> bool {
        use TensorType as T;
        stored_as.is_coded() || [T::F32, T::F16, T::BF16, T::I32, T::I64].contains(&stored_as)
    }
}

fn items<T: Pod, V>(bytes: &[u8], stride: usize, value: impl Fn(T) -> V) -> Vec<V> {
    match bytemuck::try_cast_slice(bytes) {
        // This way vectorises.
        Ok(items) if stride == size_of::<T>() => items.iter().map(|item| value(*item)).collect(),
        _ => bytes.chunks(stride).map(|item| value(pod_read_unaligned(&item[..size_of::<T>()]))).collect(),
    }
}
