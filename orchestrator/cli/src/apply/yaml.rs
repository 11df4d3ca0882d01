//! Loads YAML into a tree in which every node has its line number. Depth and size are bounded,
//! including what aliases expand to.
//!
//! Scalars stay as text, because the target field's type decides how to read them: `010` and `no`
//! are strings in a string field.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::error::{FileError, Problem};

pub const MAX_DEPTH: usize = 32;
/// The most that a file may hold once its aliases are expanded.
pub const MAX_EXPANDED_BYTES: usize = 16 << 20;
const BYTES_PER_NODE: usize = 16;

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub value: Rc<Yaml>,
}

pub enum Yaml {
    Scalar { text: String, quoted: bool },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&*self.value, Yaml::Scalar { text, quoted: false }
            if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
    }
}

/// The documents that are not empty.
pub fn documents(text: &str) -> Result<Vec<Node>, FileError> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        expanded: 0,
        deepest: 0,
    };
    let mut documents = Vec::new();
    loop {
        match reader.event()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (Event::DocumentStart(_), _) => {
                documents.extend(reader.node(0)?.filter(|node| !node.is_null()));
            }
            _ => {}
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    expanded: usize,
    /// The greatest depth reached within the node being read, aliases included.
    deepest: usize,
}

/// An anchored node, with the size and nesting depth that each alias to it adds.
struct Anchored {
    node: Node,
    bytes: usize,
    height: usize,
}

impl<'a> Reader<'a> {
    fn event(&mut self) -> Result<(Event<'a>, usize), FileError> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => Err(FileError {
                line: error.marker().line(),
                problem: Problem::Syntax(error.info().into()),
            }),
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    /// The next node, or `None` at the end of the enclosing list or map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, FileError> {
        let (event, line) = self.event()?;
        let expanded_before = self.expanded;
        let deepest_before = self.deepest;
        self.deepest = depth;
        self.grow(BYTES_PER_NODE, depth, line)?;
        let (value, anchor, tag) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                self.grow(text.len(), depth, line)?;
                let quoted = style != ScalarStyle::Plain;
                (Rc::new(Yaml::Scalar { text: text.into(), quoted }), anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Rc::new(Yaml::List(items.collect::<Result<_, _>>()?)), anchor, tag)
            }
            Event::MappingStart(anchor, tag) => {
                (Rc::new(Yaml::Map(self.entries(depth + 1)?)), anchor, tag)
            }
            Event::Alias(anchor) => {
                let Some(Anchored { node, bytes, height }) = self.anchors.get(&anchor) else {
                    return Err(FileError { line, problem: Problem::RecursiveAlias });
                };
                let value = node.value.clone();
                self.grow(*bytes, depth + height, line)?;
                (value, 0, None)
            }
            _ => {
                self.deepest = deepest_before;
                return Ok(None);
            }
        };
        if let Some(tag) = tag.filter(|tag| !tag.is_yaml_core_schema()) {
            return Err(FileError { line, problem: Problem::UnknownTag(tag.suffix.clone()) });
        }
        let node = Node { line, value };
        if anchor != 0 {
            let bytes = self.expanded - expanded_before;
            let height = self.deepest - depth;
            self.anchors.insert(anchor, Anchored { node: node.clone(), bytes, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(Some(node))
    }

    /// Counts `bytes` and `depth` toward the limits.
    fn grow(&mut self, bytes: usize, depth: usize, line: usize) -> Result<(), FileError> {
        self.expanded += bytes;
        self.deepest = self.deepest.max(depth);
        let problem = if depth > MAX_DEPTH {
            Problem::TooDeep
        } else if self.expanded > MAX_EXPANDED_BYTES {
            Problem::TooLarge
        } else {
            return Ok(());
        };
        Err(FileError { line, problem })
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, FileError> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        let mut keys = HashSet::new();
        while let Some(Node { line, value: key }) = self.node(depth)? {
            let error = |problem| Err(FileError { line, problem });
            let (Yaml::Scalar { text: key, quoted }, Some(value)) = (&*key, self.node(depth)?)
            else {
                return error(Problem::KeyNotText);
            };
            if !keys.insert(key.clone()) {
                return error(Problem::DuplicateKey(key.clone()));
            }
            if key != "<<" || *quoted {
                entries.push(Entry { key: key.clone(), line, value });
                continue;
            }
            let sources = match &*value.value {
                Yaml::List(sources) => sources,
                _ => std::slice::from_ref(&value),
            };
            for source in sources {
                let Yaml::Map(inherited) = &*source.value else {
                    return error(Problem::BadMerge);
                };
                merged.extend(inherited.iter().cloned());
            }
        }
        entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(entries)
    }
}
