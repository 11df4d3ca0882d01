//! Validates a request, as it is parsed, against the rules common to every protocol.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Call, Message, ToolResult};

#[derive(Default)]
pub(super) struct Reader {
    pub system: String,
    pub tools: Vec<String>,
    pub messages: Vec<Message>,
    prefix: DefaultHasher,
    /// The hash of all that came before the reply that is being read.
    before_reply: u64,
    call_ids: HashSet<String>,
    unanswered: Vec<String>,
    ends_in_reasoning: bool,
}

impl Reader {
    /// Adds a piece of the request to what later reasoning is bound to.
    pub fn bind(&mut self, piece: &Value) {
        match piece.as_object() {
            Some(fields) => fields
                .iter()
                .filter(|(name, _)| *name != "cache_control")
                .for_each(|field| field.hash(&mut self.prefix)),
            None => piece.hash(&mut self.prefix),
        }
    }

    pub fn prefix(&self) -> u64 {
        self.prefix.finish()
    }

    pub fn tool(&mut self, name: &Value, schema: &Value) -> Result<()> {
        let name = identifier(name, 64).context("bad tool name")?;
        ensure!(schema["type"] == "object", "the schema of {name} is not for an object");
        ensure!(!self.tools.contains(&name), "tool {name} is defined twice");
        self.tools.push(name);
        Ok(())
    }

    pub fn user(&mut self, text: &Value) -> Result<()> {
        self.all_answered()?;
        self.push(Message::User(not_blank(text)?.to_owned()))
    }

    pub fn image(&mut self, base64: &str) -> Result<()> {
        let data = BASE64_STANDARD.decode(base64).context("an image is not base64")?;
        ensure!(!data.is_empty(), "an image is empty");
        self.push(Message::Image(base64.to_owned()))
    }

    pub fn image_url(&mut self, url: &Value) -> Result<()> {
        let url = url.as_str().and_then(|url| url.strip_prefix("data:image/"));
        self.image(url.and_then(|url| url.split_once(";base64,")).context("bad image URL")?.1)
    }

    pub fn document(&mut self, name: &Value, base64: &str) -> Result<()> {
        self.all_answered()?;
        let data = BASE64_STANDARD.decode(base64).context("a document is not base64")?;
        ensure!(data.starts_with(b"%PDF-"), "a document is not a PDF");
        self.push(Message::Document { name: not_blank(name)?.into(), base64: base64.into() })
    }

    pub fn file(&mut self, file: &Value) -> Result<()> {
        let url = file["file_data"].as_str().unwrap_or_default();
        let base64 = url.strip_prefix("data:application/pdf;base64,").context("bad file_data")?;
        self.document(&file["filename"], base64)
    }

    pub fn result(&mut self, call_id: &Value, text: String, is_error: bool) -> Result<()> {
        let place = self.unanswered.iter().position(|id| call_id == id);
        let place = place.with_context(|| format!("the result {call_id} has no call before it"))?;
        let call_id = self.unanswered.remove(place);
        self.push(Message::Result(ToolResult { call_id, text, is_error }))
    }

    pub fn text(&mut self, value: &Value) -> Result<()> {
        let value = not_blank(value)?;
        self.reply()?.1.push_str(value);
        Ok(())
    }

    pub fn reasoning(&mut self, text: &str, signed: &Value) -> Result<()> {
        self.reply()?.0.push_str(text);
        self.ends_in_reasoning = true;
        let is_intact = *signed == signature(self.before_reply, text);
        ensure!(is_intact, "the reasoning {text:?} is bound to a different conversation");
        Ok(())
    }

    pub fn call(&mut self, id: &Value, name: &Value, arguments: Value) -> Result<()> {
        let id = identifier(id, 40).context("bad call id")?;
        let name = identifier(name, 64).context("bad name in a call")?;
        ensure!(self.call_ids.insert(id.clone()), "the call id {id} is used twice");
        ensure!(arguments.is_object(), "the arguments of {id} are not an object");
        self.reply()?.2.push(Call { id: id.clone(), name, arguments });
        self.unanswered.push(id);
        Ok(())
    }

    /// A call whose arguments are JSON in a string.
    pub fn function_call(&mut self, id: &Value, function: &Value) -> Result<()> {
        let arguments = serde_json::from_str(function["arguments"].as_str().unwrap_or_default());
        self.call(id, &function["name"], arguments.context("a call's arguments are not JSON")?)
    }

    pub fn all_answered(&self) -> Result<()> {
        ensure!(self.unanswered.is_empty(), "the calls {:?} have no results", self.unanswered);
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        self.all_answered()?;
        match self.messages.last() {
            None => bail!("there are no messages"),
            Some(Message::Assistant { .. }) => bail!("the last message is the assistant's"),
            Some(_) => Ok(()),
        }
    }

    fn push(&mut self, message: Message) -> Result<()> {
        ensure!(!self.ends_in_reasoning, "nothing follows the reasoning in a reply");
        self.messages.push(message);
        Ok(())
    }

    /// The reasoning, text and calls of the reply that is being read, which this may begin.
    fn reply(&mut self) -> Result<(&mut String, &mut String, &mut Vec<Call>)> {
        ensure!(!self.messages.is_empty(), "the first message is the assistant's");
        if !matches!(self.messages.last(), Some(Message::Assistant { .. })) {
            self.all_answered()?;
            self.before_reply = self.prefix();
            let (reasoning, text, calls) = Default::default();
            self.messages.push(Message::Assistant { reasoning, text, calls });
        }
        self.ends_in_reasoning = false;
        match self.messages.last_mut() {
            Some(Message::Assistant { reasoning, text, calls }) => Ok((reasoning, text, calls)),
            _ => unreachable!("a reply was just begun"),
        }
    }
}

pub(super) fn signature(prefix: u64, reasoning: &str) -> String {
    let mut hasher = DefaultHasher::new();
    (prefix, reasoning).hash(&mut hasher);
    format!("signed{:016x}", hasher.finish())
}

/// The items of a list that may be left out, but not be empty.
pub(super) fn list<'a>(parent: &'a Value, name: &str) -> Result<&'a [Value]> {
    match &parent[name] {
        Value::Null => Ok(&[]),
        Value::Array(items) if !items.is_empty() => Ok(items),
        other => bail!("{name} must be a list with something in it, not {other}"),
    }
}

/// A field that holds parts, where a plain string stands for one part of type `text_type`.
pub(super) fn parts(parent: &Value, name: &str, text_type: &str) -> Result<Vec<Value>> {
    match &parent[name] {
        Value::String(text) => Ok(vec![serde_json::json!({ "type": text_type, "text": text })]),
        _ => list(parent, name).map(<[Value]>::to_vec),
    }
}

pub(super) fn not_blank(text: &Value) -> Result<&str> {
    text.as_str().filter(|text| !text.trim().is_empty()).context("a text block is empty")
}

fn identifier(value: &Value, max_length: usize) -> Result<String> {
    let text = value.as_str().unwrap_or_default();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let fits = (1..=max_length).contains(&text.len());
    ensure!(is_plain && fits, "{value} does not match [a-zA-Z0-9_-]{{1,{max_length}}}");
    Ok(text.to_owned())
}
