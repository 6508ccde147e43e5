//! The modules depend on each other in the order of `docs/architecture.md`, and so in no circle.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn sources(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.to_owned()] };
    entries.flat_map(|entry| sources(&entry.unwrap().path())).collect()
}

#[test]
fn each_module_uses_only_those_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| Path under")).take_while(|line| !line.is_empty());
    let paths = table.skip(2).flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    let order = Vec::from_iter(paths.map(|path| path.trim_end_matches(".rs").trim_end_matches('/')));
    let place = |module: &str| order.iter().position(|listed| *listed == module).expect(module);

    let (src, path) = (root.join("src"), Regex::new(r"\bcrate::([a-z_]+)::").unwrap());
    for file in sources(&src).into_iter().filter(|file| !file.ends_with("tests.rs")) {
        let module = file.strip_prefix(&src).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main", "tests"].contains(&module) {
            continue;
        }
        let (own, text) = (place(module), fs::read_to_string(&file).unwrap());
        for used in path.captures_iter(text.split("#[cfg(test)]\nmod tests {").next().unwrap()) {
            assert!(place(&used[1]) <= own, "{} uses `{}`", file.display(), &used[1]);
        }
    }
}
