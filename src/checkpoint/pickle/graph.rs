//! The objects of a parsed pickle.

/// The index of an object in its [`Pickle`].
pub type ObjectId = usize;

/// What is kept of a Python object, apart from the items that it contains.
pub enum Object {
    Int(i64),
    Text(String),
    /// A class or a function, as `module.name`.
    Global(String),
    /// A list, a tuple or a set.
    List,
    Dict,
    /// The result of a call, which is recorded and never made. `args` is the tuple of its arguments.
    Call {
        callable: ObjectId,
        args: ObjectId,
    },
    /// Something that is stored outside the pickle, such as a tensor's storage. It holds the persistent id.
    Persistent(ObjectId),
    /// Anything whose value is of no use here, such as `None`, a float or bytes.
    Other,
}

pub(super) struct Node {
    pub object: Object,
    /// The elements of a sequence, or the keys and values of a mapping in turn.
    pub items: Vec<ObjectId>,
}

/// The objects of one pickle. They refer to each other by id, so cycles do no harm.
pub struct Pickle {
    pub(super) nodes: Vec<Node>,
    /// The object that was pickled.
    pub root: ObjectId,
}

impl Pickle {
    /// Returns the ids of all objects, whether or not the root leads to them.
    pub fn ids(&self) -> std::ops::Range<ObjectId> {
        0..self.nodes.len()
    }

    pub fn object(&self, id: ObjectId) -> &Object {
        &self.nodes[id].object
    }

    /// Returns the elements of a sequence, or the keys and values of a mapping in turn.
    pub fn items(&self, id: ObjectId) -> &[ObjectId] {
        &self.nodes[id].items
    }

    pub fn int(&self, id: ObjectId) -> Option<i64> {
        match self.object(id) {
            Object::Int(number) => Some(*number),
            _ => None,
        }
    }

    /// Returns the text of a string, or the name of a global.
    pub fn text(&self, id: ObjectId) -> Option<&str> {
        match self.object(id) {
            Object::Text(text) | Object::Global(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the keys and values of a mapping, apart from those whose key is not text.
    pub fn fields(&self, id: ObjectId) -> impl Iterator<Item = (&str, ObjectId)> {
        let items = match self.object(id) {
            Object::List => &[],
            _ => self.items(id),
        };
        let (pairs, _unpaired) = items.as_chunks();
        pairs.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }

    /// Returns the value that a mapping has for the key `name`.
    pub fn field(&self, id: ObjectId, name: &str) -> Option<ObjectId> {
        self.fields(id).find(|(key, _)| *key == name).map(|(_, value)| value)
    }
}
