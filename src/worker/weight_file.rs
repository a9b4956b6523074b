//! A model's weights as its file has them. A backend may keep them in a layout that it can't give back.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use crate::model::{Header, TensorType};

pub struct WeightFile {
    file: File,
    /// Where each weight starts. Of a split model, only the first part's are known.
    offsets: HashMap<String, (u64, TensorType)>,
}

impl WeightFile {
    pub fn open(model: &Path) -> io::Result<WeightFile> {
        let file = File::open(model)?;
        let header = Header::parse(BufReader::new(&file)).map_err(io::Error::other)?;
        let offsets = header.tensors.into_iter().map(|it| (it.name, (header.data_start + it.offset, it.stored_as)));
        Ok(WeightFile { file, offsets: offsets.collect() })
    }

    pub fn start_of(&self, name: &str, element_type: &str) -> Option<u64> {
        let (start, stored_as) = self.offsets.get(name)?;
        stored_as.name.eq_ignore_ascii_case(element_type).then_some(*start)
    }

    pub fn read(&self, start: u64, length: usize) -> Vec<u8> {
        let (mut file, mut bytes) = (&self.file, vec![0; length]);
        let read = file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut bytes));
        read.map(|()| bytes).expect("the model's file is still whole")
    }
}
