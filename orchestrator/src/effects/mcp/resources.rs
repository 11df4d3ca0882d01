//! Lists a server's resources and URI templates for the model, a page of each at a time.

use berth_machine::ToolOutput;
use rmcp::ServiceError;
use rmcp::model::{
    ClientRequest, ErrorCode, ListResourceTemplatesRequest, ListResourcesRequest,
    PaginatedRequestParams,
};
use serde_json::Value;

use super::{Link, results};

/// The cursors that the model gets begin with the name of their list.
const LISTS: [&str; 2] = ["resources", "resourceTemplates"];

/// With no cursor, gives the first page of both lists.
pub async fn list(link: &Link, cursor: &str) -> Result<ToolOutput, ServiceError> {
    let pages = match cursor.split_once(':') {
        _ if cursor.is_empty() => LISTS.map(|list| (list, None)).into(),
        Some((list, cursor)) if LISTS.contains(&list) => vec![(list, Some(cursor.into()))],
        _ => return Ok(ToolOutput::error("This tool did not give that cursor. Leave it out.")),
    };
    let mut lines = Vec::new();
    for (list, cursor) in pages {
        let params = PaginatedRequestParams::default().with_cursor(cursor);
        let request = if list == "resources" {
            ClientRequest::ListResourcesRequest(ListResourcesRequest::with_param(params))
        } else {
            let request = ListResourceTemplatesRequest::with_param(params);
            ClientRequest::ListResourceTemplatesRequest(request)
        };
        let page = match link.request(request).await {
            // Many servers have only one of the lists.
            Err(ServiceError::McpError(error)) if error.code == ErrorCode::METHOD_NOT_FOUND => {
                Value::Null
            }
            page => page?,
        };
        lines.extend(page[list].as_array().into_iter().flatten().map(results::summary));
        if let Some(next) = page["nextCursor"].as_str().filter(|next| !next.is_empty()) {
            let cursor = Value::from(format!("{list}:{next}"));
            lines.push(format!("[There are more. Pass the cursor {cursor}.]"));
        }
    }
    Ok(ToolOutput::ok(if lines.is_empty() { "[No resources.]".into() } else { lines.join("\n") }))
}
