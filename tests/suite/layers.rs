//! The folders of `src/` are layers, and those of `src/numeric/` are its parts. Each uses only those before it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

const LAYERS: [&str; 6] = ["base", "numeric", "data", "results", "model", "cli"];
const PARTS: [&str; 12] = [
    "linalg",
    "expression",
    "spec",
    "batch",
    "moments",
    "fits",
    "inference",
    "reference",
    "projection",
    "device",
    "estimators",
    "drivers",
];

/// Each path that starts at `crate` or `super` in the code of a `module`, but not in its comments, from the crate's root.
fn paths<'a>(source: &'a str, module: &[&'a str]) -> Vec<Vec<&'a str>> {
    let code = source.lines().filter_map(|line| line.split("//").next());
    let tokens =
        code.flat_map(|line| line.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_')).flat_map(|piece| {
            let (name, sign) = piece.split_at(piece.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_').len());
            [name, sign.trim()]
        });
    // `prefixes` has the path before each brace that is open.
    let (mut found, mut prefixes, mut path) = (Vec::new(), Vec::<Vec<&str>>::new(), None::<Vec<&str>>);
    for token in tokens.filter(|token| !token.is_empty()) {
        match (token, &mut path) {
            ("crate", None) => path = Some(Vec::new()),
            ("super", None) => path = Some(module[..module.len() - 1].to_vec()),
            (_, None) | (":", _) => {}
            ("super", Some(path)) => drop(path.pop()),
            ("{", Some(path)) => prefixes.push(path.clone()),
            (name, Some(path)) if name.starts_with(|c: char| c.is_alphabetic() || c == '_') => path.push(name),
            (sign, Some(ended)) => {
                found.push(ended.clone());
                prefixes.truncate(prefixes.len().saturating_sub(usize::from(sign == "}")));
                prefixes.truncate(if [",", "}"].contains(&sign) { usize::MAX } else { 0 });
                path = prefixes.last().cloned();
            }
        }
    }
    found.retain(|path| !path.is_empty());
    found
}

#[test]
fn imports_are_read_from_trees_and_paths() {
    let source = "use crate::{base::{a, b}, data::c,\n Options}; // crate::cli\nfn f() { super::super::g(x, y) }";
    let found = Vec::from_iter(paths(source, &["model", "spill", "keys"]).iter().map(|path| path.join("::")));
    assert_eq!(found, ["base::a", "base::b", "data::c", "Options", "model::g"]);
}

/// Checks that the files under each of the `folders` of a module use none of the later ones.
fn assert_ordered(parent: &[&str], folders: &[&str], unchecked: Option<&str>) {
    let root = Path::new("src").join(parent.join("/"));
    for entry in root.read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(
            folders.contains(&name.as_str()) || ["lib.rs", "main.rs", "mod.rs"].contains(&name.as_str()),
            "{name} has no place"
        );
    }
    for (index, folder) in folders.iter().enumerate().filter(|(_, folder)| Some(**folder) != unchecked) {
        let files = Vec::from_iter(
            glob::glob(&format!("{}/**/*.rs", root.join(folder).display())).unwrap().map(Result::unwrap),
        );
        assert!(!files.is_empty());
        // A test may drive its folder from above.
        for file in files
            .into_iter()
            .filter(|file| !file.ends_with("tests.rs") && !file.to_string_lossy().ends_with("faults.rs"))
        {
            let (text, stem) = (fs::read_to_string(&file).unwrap(), file.with_extension(""));
            let module =
                Vec::from_iter(stem.iter().skip(1).filter_map(|name| name.to_str()).filter(|name| *name != "mod"));
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for path in paths(code, &module) {
                let used = path.strip_prefix(parent).and_then(<[_]>::first);
                assert!(
                    used.is_none_or(|used| folders[..=index].contains(used)),
                    "{} uses {}",
                    file.display(),
                    path.join("::")
                );
            }
        }
    }
}

#[test]
fn no_layer_uses_a_later_one() {
    // The command line comes last, and may use the crate's public names, which hide their layer.
    assert_ordered(&[], &LAYERS, Some("cli"));
}

#[test]
fn no_part_of_the_core_uses_a_later_one() {
    assert_ordered(&["numeric"], &PARTS, None);
}

#[test]
fn the_core_knows_no_arrow_or_parquet() {
    for file in ["base", "numeric"].into_iter().flat_map(|layer| glob::glob(&format!("src/{layer}/**/*.rs")).unwrap()) {
        let text = fs::read_to_string(file.as_ref().unwrap()).unwrap();
        assert!(!text.contains("arrow_array") && !text.contains("parquet::"), "{file:?}");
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
    assert!(files_by_name.is_empty(), "{files_by_name:#?}");
}
