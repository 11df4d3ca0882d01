//! Matches paths against glob patterns and file types.

use std::path::Path;

use berth_wire::message::{Fault, GrepOptions};
use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};
use ignore::types::{Types, TypesBuilder};

/// A glob whose brackets and braces also match themselves, as in `app/[id]/*.tsx`.
pub struct Pattern {
    readings: GlobSet,
    /// Set if the pattern is valid only with all of those taken literally.
    pub syntax_error: Option<globset::Error>,
}

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self, globset::Error> {
        let mut readings = GlobSetBuilder::new();
        readings.add(compile(&escaped(pattern, "[]{}"))?);
        let syntax_error = match compile(&with_literal_classes(pattern)) {
            Ok(glob) => {
                readings.add(glob);
                None
            }
            Err(_) => compile(pattern).err(),
        };
        Ok(Self { readings: readings.build()?, syntax_error })
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.readings.is_match(path)
    }
}

fn compile(pattern: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(pattern).literal_separator(true).empty_alternates(true).build()
}

/// With a backslash before each of `marks` that has none.
fn escaped(text: &str, marks: &str) -> String {
    let mut escaped = String::new();
    let mut is_escaped = false;
    for character in text.chars() {
        if !is_escaped && marks.contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
        is_escaped = !is_escaped && character == '\\';
    }
    escaped
}

/// Rewrites each `[ab]` as `{[ab],\[ab\]}`, so that one pattern can use brackets in both ways.
fn with_literal_classes(pattern: &str) -> String {
    let (mut rewritten, mut rest) = (String::new(), pattern);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '[' => class_length(rest).unwrap_or(rest.len()),
            '\\' => rest.ceil_char_boundary(2),
            _ => first.len_utf8(),
        };
        let (part, after) = rest.split_at(length);
        rest = after;
        if first != '[' || class_length(part).is_none() {
            rewritten += part;
            continue;
        }
        let literal = escaped(part, "[]{},");
        // `[order-id]` is no class, since `r-i` is no range.
        let is_class = compile(part).is_ok();
        rewritten += &if is_class { format!("{{{part},{literal}}}") } else { literal };
    }
    rewritten
}

/// The length of the class at the start of `text`, with any more `]`, as in `[[...slug]]`.
fn class_length(text: &str) -> Option<usize> {
    // A `]` that comes first is a member.
    let first_member = if text[1..].starts_with(['!', '^']) { 2 } else { 1 };
    let (close, _) = text.match_indices(']').find(|(at, _)| *at > first_member)?;
    Some(text.len() - text[close..].trim_start_matches(']').len())
}

/// Which files a search by content opens.
pub struct FileFilter {
    pattern: Option<Pattern>,
    is_negated: bool,
    /// Whether the glob may be meant for a folder, as `src/` and `src` are but `*.d` is not.
    covers_folders: bool,
    types: Types,
}

impl FileFilter {
    pub fn new(options: &GrepOptions) -> Result<Self, Fault> {
        let is_negated = options.glob.starts_with('!');
        let glob = options.glob[usize::from(is_negated)..].trim_start_matches("./");
        // `*.js,*.ts` is a common way to write `{*.js,*.ts}`.
        let is_list = glob.contains(',') && !glob.contains('{');
        let covers_folders = is_negated || glob.ends_with('/') || !glob.contains(['*', '?']);
        let glob = glob.trim_end_matches('/');
        let glob = if is_list {
            format!("{{{},{}}}", glob.replace(", ", ","), escaped(glob, ","))
        } else {
            glob.to_owned()
        };
        let pattern = if glob.is_empty() {
            None
        } else {
            let pattern = Pattern::new(&glob).map_err(|error| Fault::invalid("glob", error))?;
            if let Some(error) = &pattern.syntax_error {
                return Err(Fault::invalid("glob", error));
            }
            Some(pattern)
        };

        let mut types = TypesBuilder::new();
        if !options.file_type.is_empty() {
            types.add_defaults().select(&options.file_type);
        }
        let types = types.build().map_err(|error| Fault::invalid("file_type", error))?;
        Ok(Self { pattern, is_negated, covers_folders, types })
    }

    /// The glob may describe the file's name, or its path from `root`, the workspace or `/`.
    pub fn wants(&self, path: &Path, root: &Path) -> bool {
        if self.types.matched(path, false).is_ignore() {
            return false;
        }
        let Some(pattern) = &self.pattern else { return true };
        let describes = |path: &Path| {
            let name = path.file_name().map(Path::new);
            let relative =
                [root, crate::container::workdir()].map(|base| path.strip_prefix(base).ok());
            relative.into_iter().chain([name, Some(path)]).flatten().any(|it| pattern.matches(it))
        };
        let mut folders =
            path.ancestors().skip(1).take_while(|it| *it != root && it.starts_with(root));
        let is_described = describes(path) || (self.covers_folders && folders.any(describes));
        is_described != self.is_negated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_that_names_a_folder_covers_its_files() {
        for (glob, path, is_wanted) in [
            ("src/", "src/a/b.py", true),
            ("src", "src/b.py", true),
            ("!src/", "src/b.py", false),
            ("src/", "lib/b.py", false),
            ("*.d", "conf.d/b.py", false),
        ] {
            let filter = FileFilter::new(&GrepOptions { glob: glob.into(), ..Default::default() });
            let root = crate::container::workdir();
            assert_eq!(filter.unwrap().wants(&root.join(path), root), is_wanted, "{glob} {path}");
        }
    }

    #[test]
    fn brackets_and_braces_also_match_themselves() {
        for (pattern, path) in [
            ("[id]/*.tsx", "[id]/page.tsx"),
            ("[id]/*.tsx", "d/page.tsx"),
            ("**/[order-id]/*.{ts,tsx}", "app/[order-id]/page.tsx"),
            ("[[...slug]]/*.{ts,tsx}", "[[...slug]]/page.ts"),
            ("[id]/part[0-9].txt", "[id]/part7.txt"),
            ("[*]/x", "[any]/x"),
            (r"\[id\]/x", "[id]/x"),
            ("{{name}}/*.py", "{{name}}/a.py"),
            ("a[].txt", "a[].txt"),
            ("[]a].txt", "].txt"),
        ] {
            assert!(Pattern::new(pattern).unwrap().matches(path.as_ref()), "{pattern}");
        }
        assert!(!Pattern::new(r"\[id\]/x").unwrap().matches("i/x".as_ref()));
    }

    #[test]
    fn any_short_pattern_matches_its_own_text_and_all_that_it_would_as_a_plain_glob() {
        let symbols = ['[', ']', '{', '}', ',', '!', '-', 'a', 'é'];
        for number in (0..symbols.len().pow(5)).step_by(37) {
            let digit = |place| symbols[number / symbols.len().pow(place) % symbols.len()];
            let text = String::from_iter((0..5).map(digit));
            let pattern = Pattern::new(&text).unwrap();
            assert!(pattern.matches(text.as_ref()), "{text}");
            let Ok(plain) = compile(&text).map(|glob| glob.compile_matcher()) else { continue };
            for name in ["a", "aa", "a]", "]", ",", "-a"] {
                assert!(!plain.is_match(name) || pattern.matches(name.as_ref()), "{text} {name}");
            }
        }
    }
}
