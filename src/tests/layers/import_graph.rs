//! Finds which source file of a crate imports from which, by parsing the crate with `syn`.
//!
//! A name is followed through any re-exports to the file that defines it. Test code and doc comments are ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// The segments of a path: `["adapter", "lora"]` for `adapter::lora`. A module is known by its path from the crate's
/// root.
type Segments = Vec<String>;

/// One file's use of an item that another file defines. Files are relative to `src/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    pub importer: PathBuf,
    pub definer: PathBuf,
    pub item: String,
    /// Whether the importer only passes the item on with `pub use`.
    pub is_reexport: bool,
}

/// Returns every import between the files of the library whose `lib.rs` is in `src`.
pub fn imports(src: &Path) -> BTreeSet<Import> {
    let mut modules = ModuleTree::default();
    modules.parse_file(src, Path::new("lib.rs"), Vec::new());

    let mut imports = BTreeSet::new();
    for (module_path, module) in &modules.by_path {
        for mention in &module.mentions {
            for target in modules.resolve(module_path, &mention.path, &mut Vec::new()) {
                if let Target::Item { file, name } = target
                    && file != mention.file
                {
                    let importer = mention.file.clone();
                    imports.insert(Import { importer, definer: file, item: name, is_reexport: mention.is_reexport });
                }
            }
        }
    }
    imports
}

#[derive(Default)]
struct ModuleTree {
    by_path: BTreeMap<Segments, Module>,
}

#[derive(Default)]
struct Module {
    /// The file of each item that the module defines.
    definitions: BTreeMap<String, PathBuf>,
    /// For each name that a `use` binds, the paths that it stands for.
    uses: BTreeMap<String, Vec<Segments>>,
    /// The paths before each `::*`.
    globs: Vec<Segments>,
    /// Every path that is written in the module, in a `use` or in code.
    mentions: Vec<Mention>,
}

struct Mention {
    file: PathBuf,
    path: Segments,
    is_reexport: bool,
}

/// What a path refers to.
enum Target {
    Module(Segments),
    Item { file: PathBuf, name: String },
}

/// A name that is being looked up. Globs may import each other, so a lookup must not start again inside itself.
#[derive(PartialEq)]
struct Lookup {
    module: Segments,
    name: String,
}

impl ModuleTree {
    fn parse_file(&mut self, src: &Path, file: &Path, module_path: Segments) {
        let text = fs::read_to_string(src.join(file)).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        if !is_test_only(&syntax.attrs) {
            self.add_items(src, file, module_path, &syntax.items);
        }
    }

    fn add_items(&mut self, src: &Path, file: &Path, module_path: Segments, items: &[Item]) {
        self.by_path.entry(module_path.clone()).or_default();
        for item in items.iter().filter(|item| !is_test_only(attributes(item))) {
            if let Item::Mod(child) = item {
                let child_path = appended(&module_path, child.ident.to_string());
                match &child.content {
                    Some((_, items)) => self.add_items(src, file, child_path, items),
                    None => {
                        for child_file in module_files(src, file, &child_path, &child.attrs) {
                            self.parse_file(src, &child_file, child_path.clone());
                        }
                    }
                }
                continue;
            }
            let module = self.by_path.get_mut(&module_path).expect("it was inserted above");
            if let Some(name) = defined_name(item) {
                module.definitions.insert(name.to_string(), file.to_owned());
            }
            PathCollector { module, file }.visit_item(item);
        }
    }

    /// Returns what `path` refers to in the module `scope`: nothing for a local variable or another crate's item, and
    /// two targets where a module and a function have the same name.
    fn resolve(&self, scope: &Segments, path: &[String], pending: &mut Vec<Lookup>) -> Vec<Target> {
        let Some((first, rest)) = path.split_first() else { return vec![Target::Module(scope.clone())] };
        let targets = match first.as_str() {
            "crate" => vec![Target::Module(Vec::new())],
            "self" => vec![Target::Module(scope.clone())],
            "super" => vec![Target::Module(scope[..scope.len() - 1].to_vec())],
            name => self.look_up(scope, name, pending),
        };
        if !rest.is_empty() {
            for target in &targets {
                if let Target::Module(inner) = target {
                    return self.resolve(inner, rest, pending);
                }
            }
        }
        // What follows an item is one of its variants or associated functions.
        targets
    }

    fn look_up(&self, scope: &Segments, name: &str, pending: &mut Vec<Lookup>) -> Vec<Target> {
        let Some(module) = self.by_path.get(scope) else { return Vec::new() };
        let mut targets = Vec::new();
        let child = appended(scope, name.to_owned());
        if self.by_path.contains_key(&child) {
            targets.push(Target::Module(child));
        }
        if let Some(file) = module.definitions.get(name) {
            targets.push(Target::Item { file: file.clone(), name: name.to_owned() });
        }

        let lookup = Lookup { module: scope.clone(), name: name.to_owned() };
        if pending.contains(&lookup) {
            return targets;
        }
        pending.push(lookup);
        for path in module.uses.get(name).into_iter().flatten() {
            targets.extend(self.resolve(scope, path, pending));
        }
        // A glob's own path is never looked up through the globs, which keeps the search small.
        let starts_a_glob = module.globs.iter().any(|glob| glob[0] == name);
        if targets.is_empty() && !starts_a_glob {
            for glob in &module.globs {
                for source in self.resolve(scope, glob, pending) {
                    if let Target::Module(source) = source {
                        targets.extend(self.look_up(&source, name, pending));
                    }
                }
            }
        }
        pending.pop();
        targets
    }
}

fn appended(path: &[String], segment: String) -> Segments {
    [path, &[segment]].concat()
}

/// Returns the files that a `mod name;` in `parent` can stand for: those of its `path` attributes, and the usual one.
fn module_files(src: &Path, parent: &Path, module_path: &[String], attributes: &[Attribute]) -> Vec<PathBuf> {
    static PATH_ATTRIBUTE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"path = "([^"]+)""#).unwrap());
    let mut files = Vec::new();
    for attribute in attributes {
        if attribute.path().is_ident("path")
            && let syn::Meta::NameValue(pair) = &attribute.meta
            && let syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(name), .. }) = &pair.value
        {
            return vec![parent.with_file_name(name.value())];
        }
        // As in `#[cfg_attr(unix, path = "unix.rs")]`.
        if let syn::Meta::List(list) = &attribute.meta
            && let Some(found) = PATH_ATTRIBUTE.captures(&list.tokens.to_string())
        {
            files.push(parent.with_file_name(&found[1]));
        }
    }
    let stem: PathBuf = module_path.iter().collect();
    files.extend([stem.with_extension("rs"), stem.join("mod.rs")].into_iter().filter(|file| src.join(file).exists()));
    assert!(!files.is_empty(), "the module {} has no file", module_path.join("::"));
    files
}

/// Returns whether the attributes hold `cfg(test)` or `cfg(all(test, ..))`.
fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let syn::Meta::List(list) = &attribute.meta else { return false };
        let condition = list.tokens.to_string().replace(' ', "");
        list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
    })
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

/// Records the paths of one item in its module. A `use` inside a function counts for the whole module.
struct PathCollector<'a> {
    module: &'a mut Module,
    file: &'a Path,
}

impl PathCollector<'_> {
    fn mention_in_code(&mut self, path: Segments) {
        self.module.mentions.push(Mention { file: self.file.to_owned(), path, is_reexport: false });
    }

    fn add_use_tree(&mut self, prefix: &[String], tree: &UseTree, visibility: &Visibility) {
        let (original, alias) = match tree {
            UseTree::Path(path) => {
                return self.add_use_tree(&appended(prefix, path.ident.to_string()), &path.tree, visibility);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use_tree(prefix, tree, visibility);
                }
                return;
            }
            UseTree::Glob(_) => return self.module.globs.push(prefix.to_vec()),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        let path = if original == "self" { prefix.to_vec() } else { appended(prefix, original.to_string()) };
        let name = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        self.module.uses.entry(name).or_default().push(path.clone());
        let is_reexport = !matches!(visibility, Visibility::Inherited);
        self.module.mentions.push(Mention { file: self.file.to_owned(), path, is_reexport });
    }
}

impl Visit<'_> for PathCollector<'_> {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(&[], &item.tree, &item.vis);
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_test_only(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mention_in_code(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// `syn` leaves a macro's arguments as tokens. Printed, they have a space on each side of every `::` of a path.
    fn visit_macro(&mut self, call: &syn::Macro) {
        static PATH: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+(?: :: \w+)+").unwrap());
        for path in PATH.find_iter(&call.tokens.to_string()) {
            self.mention_in_code(path.as_str().split(" :: ").map(str::to_owned).collect());
        }
        visit::visit_macro(self, call);
    }

    /// The path in `pub(in crate::adapter)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
