//! Access to a TOML table by a key of the form `section.name`, such as `train.steps`.

use toml::{Table, Value};

/// Returns the value of `key`, if the table has it.
pub fn get<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    let (section, name) = key.split_once('.')?;
    table.get(section)?.get(name)
}

/// Removes `key`, and returns the value that it had.
pub fn remove(table: &mut Table, key: &str) -> Option<Value> {
    let (section, name) = key.split_once('.')?;
    table.get_mut(section)?.as_table_mut()?.remove(name)
}
