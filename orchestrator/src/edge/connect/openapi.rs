//! An OpenAPI 3.1 description of the Connect routes, made from the descriptors and their comments.

use std::collections::BTreeMap;

use prost_reflect::{
    EnumDescriptor, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor, MethodDescriptor,
};
use serde_json::{Map, Value, json};
use tonic::Code;

use super::codec::Codec;
use super::{error, is_streaming, path};

const STREAM_NOTE: &str = "This call is a Connect stream: each message follows a byte of flags and \
    a 32-bit length, and the last one of the response tells how the call ended.";

pub fn describe(methods: &[MethodDescriptor]) -> Value {
    let mut schemas = Schemas::default();
    let (mut paths, mut tags) = (Map::new(), BTreeMap::new());
    for method in methods {
        paths.insert(path(method), json!({ "post": operation(method, &mut schemas) }));
        let service = method.parent_service();
        let description = comment(&service.parent_file(), service.path());
        let tag = json!({ "name": service.name(), "description": description });
        tags.insert(service.name().to_owned(), tag);
    }
    schemas.0.insert("connect.Error".into(), error_schema());
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Berth",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Berth's RPCs over the Connect protocol, in proto3 JSON. A response leaves \
                out the fields that have their default values.",
        },
        "tags": Vec::from_iter(tags.into_values()),
        "paths": paths,
        // A server with no keys needs none.
        "security": [{ "apiKey": [] }, {}],
        "components": {
            "schemas": schemas.0,
            "securitySchemes": { "apiKey": { "type": "http", "scheme": "bearer" } },
        },
    })
}

fn operation(method: &MethodDescriptor, schemas: &mut Schemas) -> Value {
    let service = method.parent_service();
    let mut description = comment(&method.parent_file(), method.path());
    if is_streaming(method) {
        description = format!("{description}\n\n{STREAM_NOTE}");
    }
    let content_type = Codec::Json.content_type(is_streaming(method));
    let mut content = |message| json!({ content_type: { "schema": schemas.message(&message) } });
    let failure = json!({ "application/json": { "schema": reference("connect.Error") } });
    json!({
        "operationId": format!("{}_{}", service.name(), method.name()),
        "tags": [service.name()],
        "summary": method.name(),
        "description": description,
        "requestBody": { "required": true, "content": content(method.input()) },
        "responses": {
            "200": { "description": "The response.", "content": content(method.output()) },
            "default": { "description": "An error.", "content": failure },
        },
    })
}

/// The schemas of the messages and enums that the methods use, by full name.
#[derive(Default)]
struct Schemas(BTreeMap<String, Value>);

impl Schemas {
    fn message(&mut self, message: &MessageDescriptor) -> Value {
        let name = message.full_name();
        match name {
            "google.protobuf.Timestamp" => {
                return json!({ "type": "string", "format": "date-time" });
            }
            "google.protobuf.Duration" => {
                return json!({ "type": "string", "pattern": r"^-?[0-9]+(\.[0-9]{1,9})?s$" });
            }
            "google.protobuf.FieldMask" => return json!({ "type": "string" }),
            "google.protobuf.Struct" => return json!({ "type": "object" }),
            "google.protobuf.Value" => return json!({}),
            _ if self.0.contains_key(name) => return reference(name),
            _ => {}
        }
        // Take the name first, since a message may contain itself.
        self.0.insert(name.into(), Value::Null);
        let fields =
            message.fields().map(|field| (field.json_name().to_owned(), self.field(&field)));
        let properties = Map::from_iter(fields);
        let description = comment(&message.parent_file(), message.path());
        let schema =
            json!({ "type": "object", "description": description, "properties": properties });
        self.0.insert(name.into(), schema);
        reference(name)
    }

    fn field(&mut self, field: &FieldDescriptor) -> Value {
        let mut schema = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let value = self.kind(entry.map_entry_value_field().kind());
                json!({ "type": "object", "additionalProperties": value })
            }
            kind if field.is_list() => json!({ "type": "array", "items": self.kind(kind) }),
            kind => self.kind(kind),
        };
        let mut description = comment(&field.parent_file(), field.path());
        if let Some(oneof) = field.containing_oneof().filter(|oneof| oneof.fields().len() > 1) {
            description += &format!(" At most one field of the group `{}` is set.", oneof.name());
        }
        schema["description"] = description.into();
        schema
    }

    fn kind(&mut self, kind: Kind) -> Value {
        match kind {
            Kind::Message(message) => self.message(&message),
            Kind::Enum(values) => self.enumeration(&values),
            Kind::Bool => json!({ "type": "boolean" }),
            Kind::String => json!({ "type": "string" }),
            Kind::Bytes => json!({ "type": "string", "format": "byte" }),
            Kind::Float | Kind::Double => json!({ "type": "number" }),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => {
                json!({ "type": "integer", "format": "int32" })
            }
            Kind::Uint32 | Kind::Fixed32 => {
                json!({ "type": "integer", "minimum": 0, "maximum": u32::MAX })
            }
            // Written as strings, which JavaScript does not round. Either is read.
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 | Kind::Uint64 | Kind::Fixed64 => {
                json!({ "type": ["string", "integer"], "format": "int64", "pattern": "^-?[0-9]+$" })
            }
        }
    }

    fn enumeration(&mut self, values: &EnumDescriptor) -> Value {
        self.0.entry(values.full_name().into()).or_insert_with(|| {
            let file = values.parent_file();
            let mut description = comment(&file, values.path()) + "\n";
            for value in values.values() {
                description += &format!("\n- `{}`: {}", value.name(), comment(&file, value.path()));
            }
            let names = Vec::from_iter(values.values().map(|value| value.name().to_owned()));
            json!({ "type": "string", "enum": names, "description": description })
        });
        reference(values.full_name())
    }
}

fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{name}") })
}

/// The comment above the element at `path`, on one line.
fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let source = file.file_descriptor_proto().source_code_info.as_ref();
    let location = source.and_then(|source| source.location.iter().find(|it| it.path == path));
    let text = location.map(|location| location.leading_comments()).unwrap_or_default();
    Vec::from_iter(text.split_whitespace()).join(" ")
}

fn error_schema() -> Value {
    let codes =
        Vec::from_iter((1..=16).map(|code| error::name_and_http_status(Code::from(code)).0));
    let detail = json!({
        "type": "object",
        "required": ["type", "value"],
        "properties": {
            "type": { "type": "string", "description": "Such as `google.rpc.ErrorInfo`." },
            "value": { "type": "string", "description": "The protobuf message, in unpadded base64." },
            "debug": { "type": "object", "description": "The same message in JSON." },
        },
    });
    json!({
        "type": "object",
        "required": ["code", "message"],
        "properties": {
            "code": { "type": "string", "enum": codes },
            "message": { "type": "string" },
            "details": { "type": "array", "items": detail },
        },
    })
}
