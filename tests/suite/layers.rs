//! The folders of `src/` are layers, and each uses only those before it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

const LAYERS: [&str; 6] = ["base", "numeric", "data", "results", "model", "cli"];

/// The first name of each path that starts at `crate`, in the code but not in its comments.
fn roots(source: &str) -> Vec<String> {
    let code: String = source.lines().flat_map(|line| [line.split("//").next().unwrap_or_default(), " "]).collect();
    let name = |path: &str| path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut roots = Vec::new();
    for path in code.split("crate::").skip(1) {
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (1, '{' | ',') => roots.push(name(&path[at + 1..])),
                (0, _) => {
                    roots.push(name(&path[at..]));
                    break;
                }
                _ => {}
            }
        }
    }
    roots.retain(|root: &String| !root.is_empty());
    roots
}

#[test]
fn imports_are_read_from_trees_and_paths() {
    let source = "use crate::{base::{a, b}, data::c,\n Options}; // crate::cli\nfn f() { crate::model::g(x, y) }";
    assert_eq!(roots(source), ["base", "data", "Options", "model"]);
}

#[test]
fn no_layer_uses_a_later_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for entry in source.read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(LAYERS.contains(&name.as_str()) || name == "lib.rs" || name == "main.rs", "{name} is in no layer");
    }
    // The command line comes last, and may use the crate's public names, which hide their layer.
    for (index, layer) in LAYERS[..LAYERS.len() - 1].iter().enumerate() {
        let pattern = format!("{}/**/*.rs", glob::Pattern::escape(source.join(layer).to_str().unwrap()));
        let files: Vec<_> = glob::glob(&pattern).unwrap().map(Result::unwrap).collect();
        assert!(!files.is_empty());
        // A test may drive its layer from above.
        for file in files.into_iter().filter(|file| !file.ends_with("tests.rs") && !file.ends_with("faults.rs")) {
            let text = fs::read_to_string(&file).unwrap();
            for root in roots(&text) {
                assert!(LAYERS[..=index].contains(&root.as_str()), "{} uses crate::{root}", file.display());
            }
            let foreign = ["arrow_array", "parquet::"].into_iter().find(|name| text.contains(name));
            assert!(index > 1 || foreign.is_none(), "{} uses {foreign:?}", file.display());
        }
    }
}

/// The name of the type that a line declares, if that is visible outside its module.
fn visible_type(line: &str) -> Option<&str> {
    let rest = line.trim_start().strip_prefix("pub")?;
    let rest = if rest.starts_with('(') { rest.split_once(')')?.1 } else { rest };
    let rest = rest.strip_prefix(" unsafe").unwrap_or(rest);
    let rest =
        [" struct ", " enum ", " trait ", " type ", " union "].iter().find_map(|kind| rest.strip_prefix(kind))?;
    rest.split(|c: char| !c.is_alphanumeric() && c != '_').next()
}

#[test]
fn types_are_read_from_their_declarations() {
    let lines = [
        "pub struct A<'a>(u8);",
        "  pub(in crate::x) type B = A;",
        "pub(super) trait C: D {",
        "struct E;",
        "pub fn f() {",
    ];
    assert_eq!(lines.map(visible_type), [Some("A"), Some("B"), Some("C"), None, None]);
}

#[test]
fn no_two_visible_types_share_a_name() {
    let mut files_by_name = BTreeMap::<String, Vec<PathBuf>>::new();
    for file in glob::glob("src/**/*.rs").unwrap().map(Result::unwrap) {
        for name in fs::read_to_string(&file).unwrap().lines().filter_map(visible_type) {
            files_by_name.entry(name.to_owned()).or_default().push(file.clone());
        }
    }
    assert!(files_by_name.contains_key("Options"));
    files_by_name.retain(|_, files| files.len() > 1);
    files_by_name
        .retain(|_, files| !files.iter().all(|f| f.starts_with("src/numeric") || f.starts_with("src/model/windows")));
    assert!(files_by_name.is_empty(), "{files_by_name:#?}");
}
