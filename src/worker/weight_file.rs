//! A model's weights as its files have them. A backend may keep them in a layout that it can't give back.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::rc::Rc;

use memmap2::Mmap;

use crate::model::{Header, TensorType};

#[derive(Default)]
pub struct WeightFile(HashMap<String, StoredWeight>);

pub struct StoredWeight {
    file: Rc<Mmap>,
    start: usize,
    stored_as: TensorType,
}

impl WeightFile {
    /// Given the first part of a split model, it opens them all.
    pub fn open(model: &Path) -> io::Result<WeightFile> {
        let mut weights = WeightFile::default();
        for part in weights.add_part(model)?.other_parts(model).map_err(io::Error::other)? {
            weights.add_part(&part)?;
        }
        Ok(weights)
    }

    fn add_part(&mut self, path: &Path) -> io::Result<Header> {
        // SAFETY: llama.cpp maps the same file, so one that changes under a worker ends it either way.
        let file = Rc::new(unsafe { Mmap::map(&File::open(path)?)? });
        let header = Header::parse(&file[..]).map_err(io::Error::other)?;
        for tensor in &header.tensors {
            let (file, start) = (file.clone(), (header.data_start + tensor.offset) as usize);
            self.0.insert(tensor.name.clone(), StoredWeight { file, start, stored_as: tensor.stored_as });
        }
        Ok(header)
    }

    pub fn find(&self, name: &str, element_type: &str) -> Option<&StoredWeight> {
        self.0.get(name).filter(|weight| weight.stored_as.name.eq_ignore_ascii_case(element_type))
    }
}

impl StoredWeight {
    pub fn read(&self, offset: usize, length: usize) -> &[u8] {
        &self.file[self.start + offset..][..length]
    }
}
