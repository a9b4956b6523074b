//! Chat requests in OpenAI's JSON, to the prompts that a model's template makes of them.

use std::collections::BTreeMap;
use std::io;

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::{Deserialize, Serialize};

use super::Header;

/// What llama.cpp uses for a model without a template.
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
/// A template comes with a model, and may loop for ever.
const MOST_INSTRUCTIONS: u64 = 100_000_000;

type Fields = BTreeMap<String, Value>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Request {
    messages: Option<Vec<Fields>>,
    /// Of a completion request, which needs no template.
    prompt: Option<String>,
    tools: Option<Value>,
    chat_template_kwargs: Option<Fields>,
    /// Logs and batch files keep the request under one of these.
    #[serde(alias = "request")]
    body: Option<Box<Request>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Requests(Vec<Request>),
    Request(Request),
}

impl Request {
    /// Whether the text is meant as requests, however it goes on.
    pub fn are_in(text: &str) -> bool {
        let start = text.trim_start().trim_start_matches('[').trim_start();
        start.starts_with('{') && ["\"messages\"", "\"prompt\""].iter().any(|key| text.contains(key))
    }

    /// From one object, a list of them, or one a line. Entries that hold no request, such as a log's answers, are passed over.
    pub fn parse_all(text: &str) -> Result<Vec<Request>, String> {
        let mut requests = Vec::new();
        for entry in serde_json::Deserializer::from_str(text).into_iter::<Value>() {
            let entry = entry.map_err(|error| format!("it is not valid JSON: {error}"))?;
            match Entry::deserialize(entry) {
                Ok(Entry::Requests(list)) => requests.extend(list),
                Ok(Entry::Request(request)) => requests.push(request),
                Err(_) => {
                    let number = requests.len() + 1;
                    return Err(format!("request {number} needs `messages` as a list of objects, or `prompt` as text"));
                }
            }
        }
        let unwrapped = requests.into_iter().map(|mut request| request.body.take().map_or(request, |body| *body));
        let requests = Vec::from_iter(unwrapped.filter(|it| it.messages.is_some() || it.prompt.is_some()));
        if requests.is_empty() { Err("no object in it has `messages` or `prompt`".into()) } else { Ok(requests) }
    }

    pub fn is_chat(&self) -> bool {
        self.messages.is_some()
    }

    /// Whether a message has an image or a sound.
    pub fn has_media(&self) -> bool {
        let contents = self.messages.iter().flatten().filter_map(|message| message.get("content"));
        contents.flat_map(parts).any(|part| text_of(&part).is_none())
    }
}

fn parts(content: &Value) -> Vec<Value> {
    content.as_object().and_then(|list| list.try_iter()).into_iter().flatten().collect()
}

fn text_of(part: &Value) -> Option<String> {
    part.get_attr("text").ok()?.as_str().map(String::from)
}

/// A message as templates expect it: its content is one text, and a tool call's arguments are an object.
fn normalised(message: &Fields) -> Fields {
    let mut message = message.clone();
    let content = message.remove("content").unwrap_or_default();
    let joined = || Vec::from_iter(parts(&content).iter().filter_map(text_of)).join("\n");
    message.insert("content".into(), content.as_str().map_or_else(joined, String::from).into());
    let with_arguments = |call: Value| {
        let mut fields = Fields::deserialize(&call).ok()?;
        let mut function = Fields::deserialize(fields.get("function")?).ok()?;
        let arguments = serde_json::from_str(function.get("arguments")?.as_str()?).ok()?;
        function.insert("arguments".into(), arguments);
        fields.insert("function".into(), function.into());
        Some(Value::from(fields))
    };
    if let Some(calls) = message.remove("tool_calls").filter(|calls| !calls.is_none()) {
        let calls = parts(&calls).into_iter().map(|call| with_arguments(call.clone()).unwrap_or(call));
        message.insert("tool_calls".into(), calls.collect());
    }
    message
}

pub struct ChatTemplate {
    source: String,
    variables: Fields,
    /// The BOS that the tokenizer adds, and that a prompt mustn't repeat.
    added_bos: String,
}

impl ChatTemplate {
    /// `source` takes the place of the model's own template, and `arguments` is a JSON object of more variables.
    pub fn new(model: Option<&Header>, source: Option<String>, arguments: Option<&str>) -> Result<Self, String> {
        let token = |kind: &str| model.and_then(|header| special_token(header, kind)).unwrap_or_default();
        let own = || model?.text("tokenizer.chat_template").map(String::from);
        let source = source.or_else(own).filter(|source| source != "chatml").unwrap_or(CHATML.into());
        if !source.contains('{') {
            return Err(format!(
                "only llama.cpp has the template {source:?}; give its Jinja with --chat-template-file"
            ));
        }
        let given: Fields = serde_json::from_str(arguments.unwrap_or("{}"))
            .map_err(|error| format!("--chat-template-kwargs takes a JSON object: {error}"))?;
        let mut variables = Fields::from(["bos", "eos"].map(|kind| (format!("{kind}_token"), token(kind).into())));
        variables.insert("enable_thinking".into(), true.into());
        variables.extend(given);
        let adds_bos = model.and_then(|header| header.metadata.get("tokenizer.ggml.add_bos_token")?.integers().next());
        let added_bos = if adds_bos == Some(0) { String::new() } else { token("bos") };
        // These tags mark the assistant's text for training.
        let marks = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("a valid pattern");
        let source = marks.replace_all(&source, "${1}${2}with${3}").into_owned();
        Ok(ChatTemplate { source, variables, added_bos })
    }

    pub fn prompt(&self, request: &Request) -> Result<String, String> {
        let Some(messages) = &request.messages else { return Ok(request.prompt.clone().unwrap_or_default()) };
        let mut variables = self.variables.clone();
        let is_answered = messages.last().and_then(|last| last.get("role")?.as_str()) == Some("assistant");
        variables.insert("add_generation_prompt".into(), (!is_answered).into());
        variables.insert("messages".into(), messages.iter().map(normalised).collect());
        variables.extend(request.tools.clone().map(|tools| ("tools".into(), tools)));
        variables.extend(request.chat_template_kwargs.clone().unwrap_or_default());
        let prompt = environment().render_str(&self.source, variables).map_err(|error| error.to_string())?;
        Ok(prompt.strip_prefix(&self.added_bos).unwrap_or(&prompt).to_owned())
    }
}

fn special_token(header: &Header, kind: &str) -> Option<String> {
    let id = header.metadata.get(&format!("tokenizer.ggml.{kind}_token_id"))?.integers().next()?;
    let token = header.metadata.get("tokenizer.ggml.tokens")?.texts().nth(id as usize)?;
    Some(String::from_utf8_lossy(token).into_owned())
}

/// Jinja as the transformers library sets it up, since that is what templates are written for.
fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(MOST_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| failure(&error))
    });
    environment.add_function("raise_exception", |message: &str| Err::<(), _>(failure(&message)));
    environment
}

fn failure(cause: &dyn ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`, whose spaces become tokens.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Vec::new();
    let indent = options.get::<Option<usize>>("indent")?.map(|width| vec![b' '; width.min(64)]);
    let is_compact = options.get::<Option<Vec<String>>>("separators")?.is_some_and(|given| given == [",", ":"]);
    match &indent {
        Some(indent) => {
            let pretty = serde_json::ser::PrettyFormatter::with_indent(indent);
            value.serialize(&mut serde_json::Serializer::with_formatter(&mut json, pretty))
        }
        None if is_compact => serde_json::to_writer(&mut json, value),
        None => value.serialize(&mut serde_json::Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(|error| failure(&error))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompts(template: Option<&str>, json: &str) -> Result<Vec<String>, String> {
        assert!(Request::are_in(json));
        let template = ChatTemplate::new(None, template.map(String::from), None)?;
        Request::parse_all(json)?.iter().map(|request| template.prompt(request)).collect()
    }

    #[test]
    fn requests_come_alone_in_a_list_or_in_a_log() {
        let request = r#"{"model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}"#;
        let wanted = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
        assert_eq!(prompts(None, request).unwrap(), [wanted]);
        assert_eq!(prompts(None, &format!("[{request}, {request}]")).unwrap(), [wanted, wanted]);
        let log = format!("{{\"body\": {request}}}\r\n{{\"choices\": []}}\r\n\r\n{{\"prompt\": \"raw\"}}\r\n");
        assert_eq!(prompts(None, &log).unwrap(), [wanted, "raw"]);
    }

    #[test]
    fn tools_keep_their_order_and_pythons_spaces() {
        let json = r#"{"tools": [{"z": "<é>", "a": [1, 2]}], "messages": [{"role": "assistant", "content": null,
            "tool_calls": [{"function": {"name": "f", "arguments": "{\"y\":1,\"x\":2}"}}]}]}"#;
        let template = "{{ tools[0] | tojson }}{{ messages[0].content.strip() }} {% generation %}\
                        {{ messages[0].tool_calls[0].function.arguments | tojson }}{% endgeneration %}";
        assert_eq!(prompts(Some(template), json).unwrap(), [r#"{"z": "<é>", "a": [1, 2]} {"y": 1, "x": 2}"#]);
    }

    #[test]
    fn a_bad_request_or_template_is_named() {
        let cause = |template, json| prompts(template, json).unwrap_err();
        assert!(cause(None, "{\"prompt\": \"a\"}\n{\"prompt\": \"b").contains("line 2"));
        assert!(cause(None, r#"{"messages": "Hi"}"#).contains("request 1"));
        assert!(cause(Some("{{ raise_exception('no user') }}"), r#"{"messages": []}"#).contains("no user"));
        assert!(cause(Some("llama3"), r#"{"messages": []}"#).contains("--chat-template-file"));
    }
}
