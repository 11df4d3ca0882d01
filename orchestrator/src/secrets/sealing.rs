//! Masks commands and effect results, and seals the exact form of any masked text that must still
//! be run or passed to a cell.

use berth_api::v1::content_block::Block;
use berth_api::v1::{HookAnswered, HookPoint};
use berth_machine::features::{hooks, mcp};
use berth_machine::tools::clip;
use berth_machine::{
    CallEnd, Cipher, Command, EffectResult, FeatureResult, MAX_NESTED_RESULT_CHARACTERS, Work,
};
use bytes::Bytes;

use super::restore::Originals;
use super::{Secrets, arguments, inputs};

/// The text that a hook may replace, in its sealed form. That is empty if it holds no secret.
pub enum HookSubject {
    Arguments(Bytes),
    Result(Bytes),
    Other,
}

impl HookSubject {
    /// Removes the sealed texts from a hook's request, since hooks get only the masked ones.
    pub fn take(work: &mut Work) -> Self {
        let Some(hooks::Work::Decide { hook, mut request }) = work.get().cloned() else {
            return Self::Other;
        };
        let call = request.tool_call.as_mut().map(|it| std::mem::take(&mut it.sealed_arguments));
        let result = request.tool_result.as_mut().map(|it| std::mem::take(&mut it.sealed_text));
        let point = request.point();
        *work = hooks::Work::Decide { hook, request }.into();
        match point {
            HookPoint::BeforeTool => Self::Arguments(call.unwrap_or_default()),
            HookPoint::AfterTool => Self::Result(result.unwrap_or_default()),
            _ => Self::Other,
        }
    }
}

impl Secrets {
    pub fn mask_command(&self, command: &mut Command) {
        if let Command::ChangeWorkspace(change) = command {
            for file in &mut change.uploaded_files {
                let mut masked = file.path.clone();
                self.mask.text(&mut masked);
                if masked != file.path {
                    file.sealed_path = self.masking.seal(&file.path);
                }
            }
        }
        // One that a parent forwards has been masked already.
        if let Command::AnswerInput(answer) = command
            && answer.sealed_content.is_empty()
        {
            answer.sealed_content = self.seal_arguments(&mut answer.content_json);
        }
        inputs::of_command(command).into_iter().for_each(|text| self.mask.text(text));
    }

    pub fn mask_result(&self, mut result: EffectResult, subject: HookSubject) -> EffectResult {
        if let EffectResult::WithFinding(result, finding) = result {
            let finding = self.mask_feature_result((&finding).into(), HookSubject::Other);
            return self.mask_result(*result, subject).with_finding(finding);
        }
        match &mut result {
            EffectResult::Replied(reply) => {
                for part in &mut reply.content {
                    if let Some(Block::ToolCall(call)) = &mut part.block {
                        call.sealed_arguments = self.seal_arguments(&mut call.arguments_json);
                    }
                }
            }
            EffectResult::ToolEnded {
                end: CallEnd::Asked { arguments_json, sealed, .. }, ..
            } => *sealed = self.seal_arguments(arguments_json),
            EffectResult::ToolEnded { end: CallEnd::NeedsInput(question), .. } => {
                self.mask.schema(&mut question.schema_json)
            }
            EffectResult::Feature(result) => {
                return self.mask_feature_result(FeatureResult::from(&*result), subject).into();
            }
            _ => {}
        }
        inputs::of_result(&mut result).into_iter().for_each(|text| self.mask.text(text));
        result
    }

    fn mask_feature_result(
        &self,
        mut result: FeatureResult,
        subject: HookSubject,
    ) -> FeatureResult {
        match &mut result {
            FeatureResult::Hooks(hooks::WorkResult(HookAnswered {
                replacement: Some(replacement),
                sealed_replacement,
                ..
            })) => *sealed_replacement = self.seal_replacement(replacement, subject),
            FeatureResult::Mcp(mcp::WorkResult::Listed(listing)) => {
                let tools = listing.tools.iter_mut().filter_map(|tool| tool.definition.as_mut());
                tools.for_each(|tool| self.mask.schema(&mut tool.input_schema_json));
            }
            _ => {}
        }
        inputs::of_feature_result(&mut result).into_iter().for_each(|text| self.mask.text(text));
        result
    }

    /// Seals a tool result for a cell, truncated as the machine truncates the masked one.
    pub fn seal_result(&self, exact: String) -> Bytes {
        self.masking.seal(&clip(exact, MAX_NESTED_RESULT_CHARACTERS))
    }

    pub fn seal(&self, text: &str) -> Bytes {
        self.masking.seal(text)
    }

    pub fn open(&self, sealed: &[u8]) -> Option<String> {
        self.masking.open(sealed)
    }

    /// Masks `json` in place. Returns the original sealed, or no bytes if it holds no secret.
    fn seal_arguments(&self, json: &mut String) -> Bytes {
        match self.mask.arguments(json) {
            Some(masked) => self.masking.seal(&std::mem::replace(json, masked)),
            None => Bytes::new(),
        }
    }

    /// A placeholder that a hook was shown and kept in its replacement still means the same secret.
    fn seal_replacement(&self, replacement: &mut String, subject: HookSubject) -> Bytes {
        let mut originals = Originals::default();
        match subject {
            HookSubject::Arguments(sealed) => {
                let exact = self.open(&sealed).unwrap_or_default();
                arguments::rewrite(&exact, |text| originals.add(&self.mask, text));
                let restore = |text: &mut String| *text = originals.restore(text);
                if let Some(restored) = arguments::rewrite(replacement, restore) {
                    *replacement = restored;
                }
                self.seal_arguments(replacement)
            }
            HookSubject::Result(sealed) => {
                originals.add(&self.mask, &self.open(&sealed).unwrap_or_default());
                // Mask first, so that a hook cannot pass a new secret to a cell.
                self.mask.text(replacement);
                let exact = originals.restore(replacement);
                if exact == *replacement { Bytes::new() } else { self.seal_result(exact) }
            }
            HookSubject::Other => Bytes::new(),
        }
    }
}
