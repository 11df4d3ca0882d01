//! The model's part in a scenario: what it was sent, and how it replies.

use berth_api::v1::content_block::Block;
use serde_json::Value;

use super::*;

pub const DEFAULT_MODEL: &str = "test/model";

impl Scenario {
    pub fn is_model_called(&self) -> bool {
        self.is_pending(Kind::ModelCallStarted)
    }

    /// Tells the session what the catalog says of a model.
    pub fn describe(&mut self, name: &str, facts: ModelFacts) -> &mut Self {
        self.admit(Input::ModelsDescribed([(name.into(), facts)].into())).unwrap();
        self
    }

    /// The latest request to the model.
    #[track_caller]
    pub fn prompt(&self) -> &Prompt {
        self.last_prompt.as_ref().expect("the model has not been called")
    }

    /// The messages of the latest request, one line for each part, such as `user: Hi`.
    #[track_caller]
    pub fn sent(&self) -> Vec<String> {
        self.prompt().messages.iter().flat_map(|message| lines(message)).collect()
    }

    /// The end of the latest request: its last `count` lines.
    #[track_caller]
    pub fn last_sent(&self, count: usize) -> Vec<String> {
        let mut sent = self.sent();
        sent.split_off(sent.len().saturating_sub(count))
    }

    #[track_caller]
    pub fn system_prompt(&self) -> &str {
        &self.prompt().context.system_prompt
    }

    #[track_caller]
    pub fn tool_names(&self) -> Vec<&str> {
        self.prompt().context.tools.iter().map(|tool| tool.name.as_str()).collect()
    }

    /// Each tool of the latest request as three lines: its name, description and schema.
    #[track_caller]
    pub fn tool_definitions(&self) -> String {
        let tools = self.prompt().context.tools.iter().map(|tool| {
            format!("{}\n{}\n{}\n", tool.name, tool.description, tool.input_schema_json)
        });
        tools.collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn reply(&mut self, answer: &str) -> &mut Self {
        self.reply_and_stop(answer, ModelStop::Finished)
    }

    #[track_caller]
    pub fn reply_and_stop(&mut self, answer: &str, stop: ModelStop) -> &mut Self {
        let content = if answer.is_empty() { Vec::new() } else { vec![text(answer)] };
        self.end_model_call(ModelCallFinished { content, stop: stop.into(), ..Default::default() })
    }

    #[track_caller]
    pub fn reply_with(&mut self, content: Vec<ContentBlock>, usage: Option<Usage>) -> &mut Self {
        let stop = ModelStop::Finished.into();
        self.end_model_call(ModelCallFinished { content, stop, usage, ..Default::default() })
    }

    /// The model replies with one tool call.
    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> &mut Self {
        self.call_all([(tool, arguments)])
    }

    #[track_caller]
    pub fn call_all<'a>(&mut self, calls: impl IntoIterator<Item = (&'a str, Value)>) -> &mut Self {
        let calls = calls.into_iter().map(|(tool, arguments)| tool_call(tool, arguments));
        self.reply_with(calls.collect(), None)
    }

    /// The model replies with a call whose other fields matter too.
    #[track_caller]
    pub fn call_exactly(&mut self, call: ToolCall) -> &mut Self {
        self.reply_with(vec![crate::block(Block::ToolCall(call))], None)
    }

    #[track_caller]
    pub fn fail_model(&mut self, failure: ModelFailure, error: &str) -> &mut Self {
        self.fail_model_with(failed(failure, error))
    }

    #[track_caller]
    pub fn fail_model_with(&mut self, failed: ModelCallFailed) -> &mut Self {
        self.finish(Kind::ModelCallStarted, EffectResult::ModelFailed(failed))
    }

    /// The instructions and the material of the latest side call.
    #[track_caller]
    pub fn side_prompt(&self) -> (String, String) {
        let prompt = self.state.side_prompt(self.last(Kind::SideCallStarted).purpose());
        assert!(prompt.context.tools.is_empty(), "a side call has no tools");
        (prompt.context.system_prompt.clone(), crate::text_of(&prompt.messages[0].content))
    }

    #[track_caller]
    pub fn reply_to_side_call(&mut self, answer: &str) -> &mut Self {
        let reply = ModelCallFinished { content: vec![text(answer)], ..Default::default() };
        self.finish(Kind::SideCallStarted, EffectResult::Replied(reply))
    }

    #[track_caller]
    pub fn fail_side_call(&mut self, failure: ModelFailure, error: &str) -> &mut Self {
        self.finish(Kind::SideCallStarted, EffectResult::ModelFailed(failed(failure, error)))
    }

    #[track_caller]
    fn end_model_call(&mut self, reply: ModelCallFinished) -> &mut Self {
        self.finish(Kind::ModelCallStarted, EffectResult::Replied(reply))
    }
}

pub fn tool_call(tool: &str, arguments: Value) -> ContentBlock {
    let arguments_json = arguments.to_string();
    let call = ToolCall { name: tool.into(), arguments_json, ..Default::default() };
    crate::block(Block::ToolCall(call))
}

/// The usage of a reply of this many tokens.
pub fn tokens(output_tokens: i64) -> Option<Usage> {
    Some(Usage { output_tokens, ..Default::default() })
}

fn failed(failure: ModelFailure, error: &str) -> ModelCallFailed {
    ModelCallFailed { failure: failure.into(), error: error.into(), ..Default::default() }
}

fn lines(message: &Message) -> Vec<String> {
    let author = &message.author;
    let line = |block: &Block| match block {
        Block::Text(text) => format!("{author}: {text}"),
        Block::ToolCall(call) => format!("{author} calls {} {}", call.name, call.arguments_json),
        Block::ToolResult(result) if result.is_error => format!("error: {}", result.text),
        Block::ToolResult(result) => format!("result: {}", result.text),
        other => format!("{author}: {other:?}"),
    };
    message.content.iter().filter_map(|part| part.block.as_ref()).map(line).collect()
}
