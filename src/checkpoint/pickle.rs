//! Python's pickles, of protocols 2 to 5, as a graph of plain data. A call is only noted, and nothing is imported.
//!
//! A trainer's checkpoint holds all manner of objects beside its tensors: cycles, subclasses of `dict`, tuples as keys. The
//! crates for PyTorch's files refuse some of those, whereas here any object can hold any items.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// A checkpoint of a thousand tensors takes some tens of thousands.
const MOST_OPERATIONS: usize = 4_000_000;
const MOST_BYTES: u64 = 256 << 20;

/// An object's place in its [`Pickle`].
pub type Id = usize;

pub enum Object {
    Int(i64),
    Text(String),
    /// A class or a function, as `module.name`.
    Global(String),
    /// Also a tuple or a set.
    List,
    Dict,
    /// What is called, and the tuple of its arguments.
    Call(Id, Id),
    /// Something that is stored outside the pickle, by its description.
    Persistent(Id),
    Other,
}

#[derive(Default)]
pub struct Pickle {
    /// Each with its items. Those of a mapping are keys and values in turn.
    pub objects: Vec<(Object, Vec<Id>)>,
    pub root: Id,
}

fn malformed(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its pickle {problem}"))
}

impl Pickle {
    /// Leaves `reader` just after it.
    pub fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        let (reader, objects) = (reader.take(MOST_BYTES), Vec::new());
        let mut machine = Machine { reader, objects, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        for _ in 0..MOST_OPERATIONS {
            match machine.number(1)? as u8 {
                b'.' => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                operation => machine.run(operation)?,
            }
        }
        Err(malformed("has too many parts"))
    }

    pub fn object(&self, id: Id) -> &Object {
        &self.objects[id].0
    }

    pub fn items(&self, id: Id) -> &[Id] {
        &self.objects[id].1
    }

    pub fn int(&self, id: Id) -> Option<i64> {
        if let Object::Int(number) = self.object(id) { Some(*number) } else { None }
    }

    /// That of a string or of a global's name.
    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Global(text) = self.object(id) { Some(text) } else { None }
    }

    /// The values of a mapping that have text as their keys.
    pub fn fields(&self, id: Id) -> impl Iterator<Item = (&str, Id)> {
        let items = if let Object::List = self.object(id) { &[] } else { self.items(id) };
        items.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }

    pub fn field(&self, id: Id, name: &str) -> Option<Id> {
        self.fields(id).find(|(key, _)| *key == name).map(|(_, value)| value)
    }
}

struct Machine<R> {
    reader: R,
    objects: Vec<(Object, Vec<Id>)>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead> Machine<R> {
    fn bytes(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = (&mut self.reader).take(count).read_to_end(&mut bytes)?;
        if read as u64 == count { Ok(bytes) } else { Err(malformed("is cut off")) }
    }

    /// Little-endian, and without a sign.
    fn number(&mut self, bytes: u64) -> io::Result<u64> {
        Ok(self.bytes(bytes)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their count, which is a number of this size.
    fn counted(&mut self, size: u64) -> io::Result<Vec<u8>> {
        self.number(size).and_then(|count| self.bytes(count))
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.reader.read_line(&mut line).map(|_| line.trim_end().to_owned())
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(|| malformed("takes from an empty stack"))
    }

    fn top(&mut self) -> io::Result<Id> {
        self.pop().inspect(|&id| self.stack.push(id))
    }

    /// The last `count` of the stack, or else all since the last mark.
    fn take(&mut self, count: Option<usize>) -> io::Result<Vec<Id>> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        let start =
            start.filter(|&start| start <= self.stack.len()).ok_or_else(|| malformed("lacks a container's items"))?;
        Ok(self.stack.split_off(start))
    }

    /// The operations are those of Python's `pickletools`.
    fn run(&mut self, operation: u8) -> io::Result<()> {
        match operation {
            0x80 => self.number(1).map(drop)?,
            0x95 => self.number(8).map(drop)?,
            b'(' => self.marks.push(self.stack.len()),
            // The state with which `b` builds an object is of no use here.
            b'0' | b'b' => self.pop().map(drop)?,
            b'1' => self.take(None).map(drop)?,
            b'2' => self.top().map(|id| self.stack.push(id))?,
            b'q' | b'r' | 0x94 => {
                let key = if operation == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(if operation == b'q' { 1 } else { 4 })?
                };
                self.top().map(|id| self.memo.insert(key, id))?;
            }
            b'h' | b'j' => {
                let key = self.number(if operation == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(|| malformed("refers to nothing"))?);
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let items = self.take(
                    [(b'a', 1), (b's', 2)].into_iter().find(|(own, _)| *own == operation).map(|(_, count)| count),
                )?;
                self.top().map(|id| self.objects[id].1.extend(items))?;
            }
            _ => {
                let object = self.make(operation)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(())
    }

    fn make(&mut self, operation: u8) -> io::Result<(Object, Vec<Id>)> {
        let text = |bytes: Vec<u8>| Object::Text(String::from_utf8_lossy(&bytes).into_owned());
        let object = match operation {
            b')' | b']' | 0x8f => Object::List,
            0x85..=0x87 => return Ok((Object::List, self.take(Some(usize::from(operation - 0x84)))?)),
            b't' | b'l' | 0x91 => return Ok((Object::List, self.take(None)?)),
            b'}' => Object::Dict,
            b'd' => return Ok((Object::Dict, self.take(None)?)),
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as i32).into()),
            0x8a | 0x8b => match &self.counted(if operation == 0x8a { 1 } else { 4 })?[..] {
                [] => Object::Int(0),
                [low @ .., high] if low.len() < 8 => {
                    Object::Int(low.iter().rfold((*high as i8).into(), |number, &byte| number << 8 | i64::from(byte)))
                }
                _ => Object::Other,
            },
            b'U' | 0x8c => text(self.counted(1)?),
            b'T' | b'X' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => self.bytes(8).map(|_| Object::Other)?,
            b'C' => self.counted(1).map(|_| Object::Other)?,
            b'B' => self.counted(4).map(|_| Object::Other)?,
            0x8e | 0x96 => self.counted(8).map(|_| Object::Other)?,
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                // A name is copied, so a long one that is used again and again must not be.
                let name = |id: &Id| match &self.objects[*id].0 {
                    Object::Text(text) if text.len() < 100 => text.clone(),
                    _ => String::new(),
                };
                let parts = self.stack.last_chunk::<2>().map(|parts| parts.each_ref().map(name).join("."));
                self.take(Some(2)).map(|_| Object::Global(parts.unwrap_or_default()))?
            }
            b'R' | 0x81 | 0x92 => {
                self.take(Some(2 + usize::from(operation == 0x92))).map(|parts| Object::Call(parts[0], parts[1]))?
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return Err(malformed(&format!("has the unknown operation {operation:#04x}"))),
        };
        Ok((object, Vec::new()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Pickle;

    #[test]
    fn whole_numbers_of_every_size_keep_their_sign() {
        let pickle =
            Pickle::read(&mut &b"\x80\x02(K\xffM\x00\x01J\xfe\xff\xff\xff\x8a\x05\0\0\0\0\x01\x8a\x02\0\xfft."[..])
                .unwrap();
        let numbers = pickle.items(pickle.root).iter().map(|&id| pickle.int(id).unwrap());
        assert_eq!(Vec::from_iter(numbers), [255, 256, -2, 1 << 32, -256]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_operations_give_an_error_or_a_sound_graph(
            bytes in prop::collection::vec(prop::sample::select(&b"((NNNN}]012)tdKqhaseubRQ\0\x01\x85\x86\x8a\x8c\x93\x94."[..]), 0..40),
        ) {
            if let Ok(pickle) = Pickle::read(&mut &[&b"NNN("[..], &bytes, b"."].concat()[..]) {
                let mut ids = pickle.objects.iter().flat_map(|(_, items)| items).chain([&pickle.root]);
                prop_assert!(ids.all(|&id| id < pickle.objects.len()));
            }
        }
    }
}
