//! `berth sessions requests`: prints a session's record of network requests.

use anyhow::Result;
use berth_api::v1::{ListNetworkRequestsRequest, NetworkRequest};
use berth_shared::egress::authority;

use crate::{
    client::{Client, pages},
    view,
};

pub async fn print(client: &Client, session: &str, json: bool) -> Result<()> {
    let requests = pages(usize::MAX, async |page_token| {
        let session_id = session.into();
        let request = ListNetworkRequestsRequest { session_id, page_token, page_size: 1_000 };
        let list = async || client.sessions().list_network_requests(request.clone()).await;
        client.call(list).await.map(|page| (page.requests, page.next_page_token))
    });
    let requests = requests.await?;
    if json {
        return view::print_json_list(&requests);
    }
    // No cell is shortened, since the end of a path or of a reason matters most.
    let header = ["TIME", "METHOD", "HOST", "PATH", "SECRETS", "RESULT"].map(String::from);
    view::print_table(std::iter::once(header).chain(requests.into_iter().map(row)).collect())
}

fn row(request: NetworkRequest) -> [String; 6] {
    let result = match (request.status, request.refusal.as_str()) {
        (0, "") => "no response".into(),
        (status, "") => status.to_string(),
        (_, refusal) => format!("refused: {refusal}"),
    };
    let host = authority(&request.host, request.port.try_into().unwrap_or_default());
    let secrets = request.secret_names.join(",");
    [view::time(request.time), request.method, host, request.path, secrets, result]
}
