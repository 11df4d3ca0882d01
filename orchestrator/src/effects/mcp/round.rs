//! A request that a server has ended by asking for input. Nothing stays open: the request is made
//! again, with the answers and the state that the server gave.

use std::collections::{BTreeMap, VecDeque};

use rmcp::model::{ErrorCode, ErrorData};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ServerError;
use super::prompt::{self, Prompt};

/// In revision 2025-11-25: the call was refused until a person has visited some pages.
const VISIT_REQUIRED: ErrorCode = ErrorCode(-32042);
pub const MAX_BYTES: usize = 256 << 10;

/// It is stored in the log between questions, so its fields keep their names.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Round {
    /// By the server's key. The first is the one being asked.
    unanswered: VecDeque<(String, Prompt)>,
    pub responses: BTreeMap<String, Value>,
    pub request_state: Option<String>,
    /// Set if the server ended the call with this error. Only the model may then make it again.
    pub refusal: Option<String>,
}

impl Round {
    /// `None` if the result is final.
    pub fn of_result(result: &Value) -> Result<Option<Self>, ServerError> {
        if result["resultType"] != "input_required" {
            return Ok(None);
        }
        if result.to_string().len() > MAX_BYTES {
            return Err(ServerError::RoundTooLarge);
        }
        let request_state = result["requestState"].as_str().map(String::from);
        let mut round = Self { request_state, ..Self::default() };
        for (key, request) in result["inputRequests"].as_object().into_iter().flatten() {
            if request["method"] != prompt::METHOD {
                return Err(ServerError::UnsupportedInput(request["method"].to_string()));
            }
            round.unanswered.push_back((key.clone(), Prompt::parse(&request["params"])?));
        }
        if round.unanswered.is_empty() && round.request_state.is_none() {
            return Err(ServerError::EmptyRound);
        }
        Ok(Some(round))
    }

    /// `None` for an ordinary error.
    pub fn of_error(error: &ErrorData) -> Option<Self> {
        let data = error.data.as_ref().filter(|_| error.code == VISIT_REQUIRED)?;
        if data.to_string().len() + error.message.len() > MAX_BYTES {
            return None;
        }
        let pages = data["elicitations"].as_array()?.iter().enumerate();
        let page =
            |(index, params): (usize, _)| Some((index.to_string(), Prompt::parse(params).ok()?));
        let unanswered: VecDeque<_> = pages.map(page).collect::<Option<_>>()?;
        let refusal = Some(error.message.to_string());
        (!unanswered.is_empty()).then(|| Self { unanswered, refusal, ..Self::default() })
    }

    pub fn next_prompt(&self) -> Option<Prompt> {
        self.unanswered.front().map(|(_, prompt)| prompt.clone())
    }

    pub fn answer(&mut self, response: Value) {
        if let Some((key, _)) = self.unanswered.pop_front() {
            self.responses.insert(key, response);
        }
    }

    pub fn is_accepted(&self) -> bool {
        self.responses.values().all(|response| response["action"] == "accept")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_result_that_cannot_be_continued_is_an_error() {
        let sampling = json!({ "a": { "method": "sampling/createMessage" } });
        let blank = json!({ "a": { "method": prompt::METHOD } });
        for (field, value, problem) in [
            ("inputRequests", json!({}), "did not say what"),
            ("inputRequests", sampling, "sampling/createMessage"),
            ("inputRequests", blank, "no message"),
            ("requestState", json!("x".repeat(MAX_BYTES)), "over 256 KiB"),
        ] {
            let result = json!({ "resultType": "input_required", field: value });
            let error = Round::of_result(&result).unwrap_err().to_string();
            assert!(error.contains(problem), "{error}");
        }
    }
}
