//! Streams a reply as server-sent events.

use std::io;

use axum::body::{Body, Bytes};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::reply::{Block, Interlude, Part, Usage};
use super::rules::signature;
use super::{Reply, Stop};

/// A protocol's events. `index` counts blocks, and a block's id is always set.
pub(super) trait Writer {
    fn start(&mut self, usage: Usage) -> Vec<Value>;
    fn open(&mut self, index: usize, block: &Block) -> Vec<Value>;
    fn delta(&mut self, index: usize, block: &Block, piece: &str) -> Value;
    fn close(&mut self, index: usize, block: &Block, signature: &str) -> Vec<Value>;
    fn end(&mut self, stop: Stop, has_calls: bool, usage: Usage) -> Vec<Value>;
    fn overload(&self) -> Value;
}

impl Block {
    pub(super) fn content(&self) -> &str {
        let (Self::Text(content)
        | Self::Reasoning(content)
        | Self::Call { arguments: content, .. }) = self;
        content
    }
}

/// `prefix` is the hash of the request's conversation, and `bytes` its size.
pub(super) fn play(reply: Reply, writer: &mut dyn Writer, prefix: u64, bytes: usize) -> Body {
    let blocks = || {
        reply.parts.iter().filter_map(|part| match part {
            Part::Block(block) => Some(block),
            Part::Interlude(_) => None,
        })
    };
    let output = blocks().map(|block| block.content().len()).sum::<usize>() / 4 + 1;
    let usage = reply.usage.unwrap_or(Usage { input: bytes / 4, output, cached: 0 });
    let has_calls = reply.has_calls();

    let mut script = Script { writer, prefix, steps: Vec::new(), open: None, index: 0 };
    script.write(|writer| writer.start(usage));
    for part in reply.parts {
        match part {
            Part::Block(block) => script.add(block),
            Part::Interlude(Interlude::Overload) => {
                script.write(|writer| vec![writer.overload()]);
                return body(script.steps, reply.byte_by_byte);
            }
            Part::Interlude(interlude) => script.steps.push(interlude),
        }
    }
    script.close();
    script.write(|writer| writer.end(reply.stop, has_calls, usage));
    body(script.steps, reply.byte_by_byte)
}

struct Script<'a> {
    writer: &'a mut dyn Writer,
    prefix: u64,
    steps: Vec<Interlude>,
    open: Option<Block>,
    index: usize,
}

impl Script<'_> {
    fn add(&mut self, mut block: Block) {
        if let (Some(Block::Text(so_far)), Block::Text(more)) = (&mut self.open, &block) {
            so_far.push_str(more);
        } else {
            self.close();
            let index = self.index;
            if let Block::Call { id, .. } = &mut block {
                id.get_or_insert_with(|| format!("call_{:016x}_{index}", self.prefix));
            }
            self.write(|writer| writer.open(index, &block));
            self.open = Some(block.clone());
        }
        let (index, content) = (self.index, block.content());
        let (head, tail) = content.split_at(content.floor_char_boundary(content.len() / 2));
        self.write(|writer| [head, tail].map(|piece| writer.delta(index, &block, piece)).into());
    }

    fn close(&mut self) {
        if let Some(block) = self.open.take() {
            let (index, signature) = (self.index, signature(self.prefix, block.content()));
            self.write(|writer| writer.close(index, &block, &signature));
            self.index += 1;
        }
    }

    fn write(&mut self, events: impl FnOnce(&mut dyn Writer) -> Vec<Value>) {
        let events = events(self.writer).into_iter().map(|event| match (&event, &event["type"]) {
            (Value::String(plain), _) => format!("data: {plain}\n\n"),
            (_, Value::String(name)) => format!("event: {name}\ndata: {event}\n\n"),
            _ => format!("data: {event}\n\n"),
        });
        match self.steps.last_mut() {
            Some(Interlude::Raw(text)) => text.extend(events),
            _ => self.steps.push(Interlude::Raw(events.collect())),
        }
    }
}

fn body(steps: Vec<Interlude>, byte_by_byte: bool) -> Body {
    let chunks = stream::iter(steps).then(async |step| match step {
        Interlude::Raw(text) => Ok(Bytes::from(text)),
        Interlude::Hold(barrier) => {
            barrier.pass().await;
            Ok(Bytes::new())
        }
        Interlude::Disconnect | Interlude::Overload => {
            // Lets the server flush what came before.
            tokio::task::yield_now().await;
            Err(io::Error::other("the script breaks the connection"))
        }
    });
    Body::from_stream(chunks.flat_map(move |chunk| {
        stream::iter(match chunk {
            Ok(bytes) if byte_by_byte => (0..bytes.len()).map(|i| Ok(bytes.slice(i..=i))).collect(),
            whole => vec![whole],
        })
    }))
}
