//! YAML as a tree that knows its lines. Scalars stay text, since the field that each is for says
//! how to read it: `010` and `no` are strings where a string is wanted.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

const MAX_DEPTH: usize = 32;
/// The most that a file may hold once its aliases are expanded.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const BYTES_PER_NODE: usize = 16;

#[derive(Debug, PartialEq)]
pub struct Mistake {
    pub line: usize,
    pub message: String,
}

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
pub fn documents(text: &str) -> Result<Vec<Node>, Mistake> {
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

struct Anchored {
    node: Node,
    bytes: usize,
    height: usize,
}

impl<'a> Reader<'a> {
    fn event(&mut self) -> Result<(Event<'a>, usize), Mistake> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => Err(Mistake {
                line: error.marker().line(),
                message: format!(
                    "not YAML: {}; indent with spaces, and quote text that has `: ` in it \
                     or starts with punctuation",
                    error.info()
                ),
            }),
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    /// The next node, or `None` at the end of the enclosing list or map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Mistake> {
        let (event, line) = self.event()?;
        let (expanded_before, deepest_before) = (self.expanded, self.deepest);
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
                    return Err(Mistake {
                        line,
                        message: "this alias is inside its anchor".into(),
                    });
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
            let message = format!("the tag !{} means nothing here; quote it as text", tag.suffix);
            return Err(Mistake { line, message });
        }
        let node = Node { line, value };
        if anchor != 0 {
            let (bytes, height) = (self.expanded - expanded_before, self.deepest - depth);
            self.anchors.insert(anchor, Anchored { node: node.clone(), bytes, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(Some(node))
    }

    fn grow(&mut self, bytes: usize, depth: usize, line: usize) -> Result<(), Mistake> {
        self.expanded += bytes;
        self.deepest = self.deepest.max(depth);
        let message = if depth > MAX_DEPTH {
            format!("nested deeper than the limit of {MAX_DEPTH} levels")
        } else if self.expanded > MAX_EXPANDED_BYTES {
            format!("the file expands past the limit of {} MiB", MAX_EXPANDED_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Mistake { line, message })
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Mistake> {
        let (mut entries, mut merged, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
        while let Some(Node { line, value: key }) = self.node(depth)? {
            let mistake = |message| Err(Mistake { line, message });
            let (Yaml::Scalar { text: key, quoted }, Some(value)) = (&*key, self.node(depth)?)
            else {
                return mistake("a key must be text; quote anything that has {{ }} in it".into());
            };
            if !keys.insert(key.clone()) {
                return mistake(format!(
                    "`{key}` is set twice; keep one, or put --- between two definitions"
                ));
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
                    return mistake("`<<` takes a mapping or a list of them".into());
                };
                merged.extend(inherited.iter().cloned());
            }
        }
        entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(entries)
    }
}
