//! Finds the tensors in a pickle, by recognising the calls with which PyTorch would rebuild them.

use std::collections::{BTreeMap, HashSet};

use super::container::Container;
use super::storage::{StorageInfo, TensorView};
use crate::checkpoint::pickle::{Object, ObjectId};

/// How deeply the calls that rebuild one tensor may be nested.
const MAX_CALL_DEPTH: usize = 4;
/// The limit on a key, and on the dotted keys that lead to it. It also bounds how deeply mappings may be nested.
const MAX_NAME_LEN: usize = 500;
const MAX_DIMS: usize = 8;
/// The size of the widest dtype.
const MAX_ELEMENT_BYTES: usize = 8;

/// Returns the tensors under `state_dict`, where a trainer keeps them beside its optimiser's, or else all tensors.
/// The keys of nested mappings are joined with dots.
pub fn find_tensors(container: &Container) -> BTreeMap<String, TensorView> {
    let pickle = &container.pickle;
    let state_dict = pickle.field(pickle.root, "state_dict").unwrap_or(pickle.root);
    let mut finder = TensorFinder { container, visited: HashSet::new(), tensors: BTreeMap::new() };
    finder.visit_mapping(state_dict, "");
    finder.tensors
}

struct TensorFinder<'a> {
    container: &'a Container,
    /// The mappings that have been entered, since a pickle may have cycles.
    visited: HashSet<ObjectId>,
    tensors: BTreeMap<String, TensorView>,
}

impl TensorFinder<'_> {
    fn visit_mapping(&mut self, mapping: ObjectId, prefix: &str) {
        if prefix.len() > MAX_NAME_LEN || !self.visited.insert(mapping) {
            return;
        }
        let container = self.container;
        for (key, value) in container.pickle.fields(mapping) {
            if key.len() > MAX_NAME_LEN {
                continue;
            }
            if let Some(view) = self.parse_tensor(value, MAX_CALL_DEPTH) {
                self.tensors.insert(format!("{prefix}{key}"), view);
            } else {
                self.visit_mapping(value, &format!("{prefix}{key}."));
            }
        }
    }

    /// Returns the dense tensor that an object is, if it is one.
    fn parse_tensor(&self, id: ObjectId, depth_left: usize) -> Option<TensorView> {
        let &Object::Call { callable, args } = self.container.pickle.object(id) else { return None };
        self.parse_rebuild_call(callable, args, depth_left)
    }

    /// Returns the dense tensor that a call would rebuild, if it rebuilds one.
    fn parse_rebuild_call(&self, callable: ObjectId, args: ObjectId, depth_left: usize) -> Option<TensorView> {
        let depth_left = depth_left.checked_sub(1)?;
        let pickle = &self.container.pickle;
        match pickle.text(callable)? {
            "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2" => self.parse_view(pickle.items(args)),
            "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state" => {
                let &[data, ..] = pickle.items(args) else { return None };
                self.parse_tensor(data, depth_left)
            }
            "torch._tensor._rebuild_from_type_v2" => {
                let &[inner_callable, _subclass, inner_args, ..] = pickle.items(args) else { return None };
                self.parse_rebuild_call(inner_callable, inner_args, depth_left)
            }
            _ => None,
        }
    }

    /// Parses the arguments of `_rebuild_tensor`.
    fn parse_view(&self, args: &[ObjectId]) -> Option<TensorView> {
        let &[storage, storage_offset, shape, strides, ..] = args else { return None };
        let storage = StorageInfo::parse(&self.container.pickle, storage)?;
        let shape = self.parse_dims(shape)?;
        let strides = self.parse_dims(strides)?;
        let max_bytes = shape.iter().try_fold(MAX_ELEMENT_BYTES, |bytes, &size| bytes.checked_mul(size));
        if max_bytes.is_none() || shape.len() != strides.len() {
            return None;
        }
        Some(TensorView {
            storage: *self.container.storages.get(storage.key)?,
            dtype: storage.dtype,
            storage_offset: self.parse_usize(storage_offset)?,
            shape,
            strides,
        })
    }

    /// Parses a tuple with one number for each dimension.
    fn parse_dims(&self, tuple: ObjectId) -> Option<Vec<usize>> {
        let items = self.container.pickle.items(tuple);
        if items.len() > MAX_DIMS {
            return None;
        }
        items.iter().map(|&id| self.parse_usize(id)).collect()
    }

    fn parse_usize(&self, id: ObjectId) -> Option<usize> {
        self.container.pickle.int(id)?.try_into().ok()
    }
}
