//! MCP servers, the web tools and attachments.
