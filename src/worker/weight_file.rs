//! A model's weights as its files have them. A backend may keep them in a layout that it can't give back.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::rc::Rc;

use crate::model::{Header, TensorType};

#[derive(Default)]
pub struct WeightFile(HashMap<String, StoredWeight>);

pub struct StoredWeight {
    file: Rc<File>,
    start: u64,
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
        let file = Rc::new(File::open(path)?);
        let header = Header::parse(BufReader::new(&*file)).map_err(io::Error::other)?;
        for tensor in &header.tensors {
            let (file, start) = (file.clone(), header.data_start + tensor.offset);
            self.0.insert(tensor.name.clone(), StoredWeight { file, start, stored_as: tensor.stored_as });
        }
        Ok(header)
    }

    pub fn find(&self, name: &str, element_type: &str) -> Option<&StoredWeight> {
        self.0.get(name).filter(|weight| weight.stored_as.name.eq_ignore_ascii_case(element_type))
    }
}

impl StoredWeight {
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let (mut file, mut bytes) = (&*self.file, vec![0; length]);
        let read = file.seek(SeekFrom::Start(self.start + offset as u64)).and_then(|_| file.read_exact(&mut bytes));
        read.map(|()| bytes).expect("the model's file is still whole")
    }
}
