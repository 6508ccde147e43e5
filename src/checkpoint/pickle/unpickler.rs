//! The stack machine that runs a pickle's opcodes.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use super::graph::{Node, Object, ObjectId, Pickle};
use super::opcode;

/// A checkpoint of a thousand tensors takes some tens of thousands of opcodes.
const MAX_OPCODES: usize = 4_000_000;
const MAX_PICKLE_BYTES: u64 = 256 << 20;

/// `STACK_GLOBAL` copies its two names, so a long string that is used again and again could fill the memory.
/// A name of this length or more is taken as empty.
const GLOBAL_NAME_LIMIT: usize = 100;

/// Parses one pickle, and leaves `reader` just after it.
pub fn unpickle(reader: &mut impl BufRead) -> io::Result<Pickle> {
    let mut unpickler = Unpickler {
        reader: reader.take(MAX_PICKLE_BYTES),
        nodes: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
    };
    for _ in 0..MAX_OPCODES {
        let code = unpickler.read_uint(1)? as u8;
        if code == opcode::STOP {
            let root = unpickler.pop()?;
            return Ok(Pickle { nodes: unpickler.nodes, root });
        }
        unpickler.execute(code)?;
    }
    Err(malformed("has too many parts"))
}

fn malformed(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its pickle {problem}"))
}

struct Unpickler<R> {
    reader: R,
    /// Every object that has been created, by id.
    nodes: Vec<Node>,
    stack: Vec<ObjectId>,
    /// The height of the stack at each `MARK` that is still open.
    marks: Vec<usize>,
    memo: HashMap<u64, ObjectId>,
}

impl<R: BufRead> Unpickler<R> {
    /// Runs any opcode but `STOP`.
    fn execute(&mut self, code: u8) -> io::Result<()> {
        match code {
            opcode::PROTO => _ = self.read_bytes(1)?,
            opcode::FRAME => _ = self.read_bytes(8)?,
            opcode::MARK => self.marks.push(self.stack.len()),
            // The state with which `BUILD` initialises an object is of no use here.
            opcode::POP | opcode::BUILD => _ = self.pop()?,
            opcode::POP_MARK => _ = self.pop_to_mark()?,
            opcode::DUP => self.stack.push(self.top()?),
            opcode::BINPUT | opcode::LONG_BINPUT => {
                let key = self.read_uint(if code == opcode::BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            opcode::MEMOIZE => {
                let key = self.memo.len() as u64;
                self.memo.insert(key, self.top()?);
            }
            opcode::BINGET | opcode::LONG_BINGET => {
                let key = self.read_uint(if code == opcode::BINGET { 1 } else { 4 })?;
                let id = self.memo.get(&key).ok_or_else(|| malformed("refers to nothing"))?;
                self.stack.push(*id);
            }
            opcode::APPEND | opcode::SETITEM | opcode::APPENDS | opcode::SETITEMS | opcode::ADDITEMS => {
                let items = match code {
                    opcode::APPEND => self.pop_many(1)?,
                    opcode::SETITEM => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                let container = self.top()?;
                self.nodes[container].items.extend(items);
            }
            _ => {
                let node = self.create_node(code)?;
                self.stack.push(self.nodes.len());
                self.nodes.push(node);
            }
        }
        Ok(())
    }

    /// Runs an opcode that creates an object.
    fn create_node(&mut self, code: u8) -> io::Result<Node> {
        let list = |items| Node { object: Object::List, items };
        let dict = |items| Node { object: Object::Dict, items };
        Ok(match code {
            opcode::EMPTY_TUPLE | opcode::EMPTY_LIST | opcode::EMPTY_SET => list(Vec::new()),
            opcode::TUPLE1 => list(self.pop_many(1)?),
            opcode::TUPLE2 => list(self.pop_many(2)?),
            opcode::TUPLE3 => list(self.pop_many(3)?),
            opcode::TUPLE | opcode::LIST | opcode::FROZENSET => list(self.pop_to_mark()?),
            opcode::EMPTY_DICT => dict(Vec::new()),
            opcode::DICT => dict(self.pop_to_mark()?),
            _ => Node { object: self.create_non_container(code)?, items: Vec::new() },
        })
    }

    fn create_non_container(&mut self, code: u8) -> io::Result<Object> {
        let text = |bytes: Vec<u8>| Object::Text(String::from_utf8_lossy(&bytes).into_owned());
        let ignored = |_bytes: Vec<u8>| Object::Other;
        Ok(match code {
            opcode::BININT1 => Object::Int(self.read_uint(1)? as i64),
            opcode::BININT2 => Object::Int(self.read_uint(2)? as i64),
            opcode::BININT => Object::Int(i64::from(self.read_uint(4)? as i32)),
            opcode::LONG1 => decode_long(&self.read_length_prefixed(1)?),
            opcode::LONG4 => decode_long(&self.read_length_prefixed(4)?),
            opcode::SHORT_BINSTRING | opcode::SHORT_BINUNICODE => text(self.read_length_prefixed(1)?),
            opcode::BINSTRING | opcode::BINUNICODE => text(self.read_length_prefixed(4)?),
            opcode::BINUNICODE8 => text(self.read_length_prefixed(8)?),
            opcode::NONE | opcode::NEWTRUE | opcode::NEWFALSE => Object::Other,
            opcode::BINFLOAT => ignored(self.read_bytes(8)?),
            opcode::SHORT_BINBYTES => ignored(self.read_length_prefixed(1)?),
            opcode::BINBYTES => ignored(self.read_length_prefixed(4)?),
            opcode::BINBYTES8 | opcode::BYTEARRAY8 => ignored(self.read_length_prefixed(8)?),
            opcode::GLOBAL => {
                let module = self.read_line()?;
                let name = self.read_line()?;
                Object::Global(format!("{module}.{name}"))
            }
            opcode::STACK_GLOBAL => {
                let module_and_name: Vec<&str> = self.pop_many(2)?.into_iter().map(|id| self.short_text(id)).collect();
                Object::Global(module_and_name.join("."))
            }
            opcode::REDUCE | opcode::NEWOBJ | opcode::NEWOBJ_EX => {
                // `NEWOBJ_EX` has keyword arguments as its third operand, which are ignored.
                let operands = self.pop_many(if code == opcode::NEWOBJ_EX { 3 } else { 2 })?;
                Object::Call { callable: operands[0], args: operands[1] }
            }
            opcode::BINPERSID => Object::Persistent(self.pop()?),
            _ => return Err(malformed(&format!("has the unknown operation {code:#04x}"))),
        })
    }

    fn short_text(&self, id: ObjectId) -> &str {
        match &self.nodes[id].object {
            Object::Text(text) if text.len() < GLOBAL_NAME_LIMIT => text,
            _ => "",
        }
    }

    fn read_bytes(&mut self, len: u64) -> io::Result<Vec<u8>> {
        // The buffer grows with what is read, so a false length allocates nothing.
        let mut bytes = Vec::new();
        (&mut self.reader).take(len).read_to_end(&mut bytes)?;
        if bytes.len() as u64 != len {
            return Err(malformed("is cut off"));
        }
        Ok(bytes)
    }

    /// Reads a little-endian unsigned integer of at most 8 bytes.
    fn read_uint(&mut self, num_bytes: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        bytes[..num_bytes].copy_from_slice(&self.read_bytes(num_bytes as u64)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads a length of `prefix_bytes` bytes, and then that many bytes.
    fn read_length_prefixed(&mut self, prefix_bytes: usize) -> io::Result<Vec<u8>> {
        let len = self.read_uint(prefix_bytes)?;
        self.read_bytes(len)
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.reader.read_line(&mut line)?;
        Ok(line.trim_end().to_owned())
    }

    fn top(&self) -> io::Result<ObjectId> {
        self.stack.last().copied().ok_or_else(|| malformed("takes from an empty stack"))
    }

    fn pop(&mut self) -> io::Result<ObjectId> {
        let id = self.top()?;
        self.stack.pop();
        Ok(id)
    }

    /// Pops the top `count` objects, and returns them in the order in which they were pushed.
    fn pop_many(&mut self, count: usize) -> io::Result<Vec<ObjectId>> {
        self.pop_down_to(self.stack.len().checked_sub(count))
    }

    /// Pops the last mark and everything that was pushed since.
    fn pop_to_mark(&mut self) -> io::Result<Vec<ObjectId>> {
        let height = self.marks.pop();
        self.pop_down_to(height)
    }

    fn pop_down_to(&mut self, height: Option<usize>) -> io::Result<Vec<ObjectId>> {
        match height {
            Some(height) if height <= self.stack.len() => Ok(self.stack.split_off(height)),
            _ => Err(malformed("lacks a container's items")),
        }
    }
}

/// Decodes a little-endian two's complement integer. One of more than 8 bytes is not kept.
fn decode_long(bytes: &[u8]) -> Object {
    if bytes.len() > 8 {
        return Object::Other;
    }
    let is_negative = bytes.last().is_some_and(|&highest| highest >= 0x80);
    let mut sign_extended = if is_negative { [0xff; 8] } else { [0; 8] };
    sign_extended[..bytes.len()].copy_from_slice(bytes);
    Object::Int(i64::from_le_bytes(sign_extended))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::unpickle;

    #[test]
    fn integers_of_every_size_keep_their_sign() {
        let bytes = b"\x80\x02(K\xffM\x00\x01J\xfe\xff\xff\xff\x8a\x05\0\0\0\0\x01\x8a\x02\0\xfft.";
        let pickle = unpickle(&mut &bytes[..]).unwrap();
        let integers: Vec<i64> = pickle.items(pickle.root).iter().map(|&id| pickle.int(id).unwrap()).collect();
        assert_eq!(integers, [255, 256, -2, 1 << 32, -256]);
    }

    /// Opcodes and small operands. The repeated ones are drawn more often, so that the stack is seldom empty.
    const RANDOM_BYTES: &[u8] = b"((NNNN}]012)tdKqhaseubRQ\0\x01\x85\x86\x8a\x8c\x93\x94.";

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: RngSeed::Fixed(0),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn random_opcodes_give_an_error_or_a_graph_without_dangling_ids(
            bytes in prop::collection::vec(prop::sample::select(RANDOM_BYTES), 0..40),
        ) {
            let program = [&b"NNN("[..], &bytes, b"."].concat();
            if let Ok(pickle) = unpickle(&mut &program[..]) {
                let mut referenced = pickle.ids().flat_map(|id| pickle.items(id)).chain([&pickle.root]);
                prop_assert!(referenced.all(|id| pickle.ids().contains(id)));
            }
        }
    }
}
