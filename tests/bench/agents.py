"""The same agent in LangGraph and in DBOS, each written as its own manual recommends.

Both use SQLite in WAL mode, synced at each commit, and one process with a thread for each session.
"""

import sqlite3
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
from berth.sandbox.v1 import service_pb2_grpc
from service import Berth
from timing import expect

MODEL = {"model": "claude-bench", "max_tokens": 1024}


def connect(database):
    connection = sqlite3.connect(database, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode = WAL")
    expect_synced(connection)
    return connection


def expect_synced(connection, *_):
    expect(connection.execute("PRAGMA synchronous").fetchone(), (2,))


def langgraph_loop(ask, sh, database):
    """`ask` is given the tools, and returns the function from messages to a reply."""
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import tool
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    @tool
    def bash(command: str, config: RunnableConfig) -> str:
        """Runs a command."""
        return sh(config["configurable"]["thread_id"], command)

    reply = ask([bash])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [reply(state["messages"])]})
    graph.add_node("tools", ToolNode([bash]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    agent = graph.compile(checkpointer=SqliteSaver(connect(database)))

    def run(sandbox, task):
        config = {"configurable": {"thread_id": sandbox}, "recursion_limit": 10_000}
        state = agent.invoke({"messages": [("user", task)]}, config, durability="sync")
        return state["messages"][-1].text

    return run


def langgraph(url, sh, database):
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(base_url=url, api_key="none", **MODEL)
    return langgraph_loop(lambda tools: model.bind_tools(tools).invoke, sh, database)


def dbos(url, sh, database):
    from anthropic import Anthropic
    from dbos import DBOS, SetWorkflowID
    from sqlalchemy import Pool, event

    event.listen(Pool, "connect", expect_synced)
    connect(database).close()
    config = {"name": "bench", "system_database_url": f"sqlite:///{database}"}
    DBOS(config={**config, "log_level": "ERROR"})
    client = Anthropic(base_url=url, api_key="none")
    schema = {"type": "object", "properties": {"command": {"type": "string"}}}
    tools = [{"name": "bash", "description": "Runs a command.", "input_schema": schema}]

    @DBOS.step()
    def ask(messages):
        reply = client.messages.create(messages=messages, tools=tools, **MODEL)
        return reply.content[0].model_dump(exclude_none=True)

    @DBOS.step()
    def bash(sandbox, command):
        return sh(sandbox, command)

    @DBOS.workflow()
    def agent(sandbox, task):
        messages = [{"role": "user", "content": task}]
        while (block := ask(messages))["type"] == "tool_use":
            output = bash(sandbox, block["input"]["command"])
            result = {
                "type": "tool_result",
                "tool_use_id": block["id"],
                "content": output,
            }
            messages.append({"role": "assistant", "content": [block]})
            messages.append({"role": "user", "content": [result]})
        return block["text"]

    def run(sandbox, task):
        with SetWorkflowID(uuid.uuid4().hex):
            return agent(sandbox, task)

    DBOS.launch()
    return run


def main(peer, model, sandbox_service, database, sessions, *tasks):
    api = service_pb2_grpc.SandboxServiceStub(grpc.insecure_channel(sandbox_service))
    service = Berth(api, sandbox_service, None, None, None)
    start = {"LangGraph": langgraph, "DBOS": dbos}[peer]
    run = start(f"http://{model}", service.sh, database)
    with ThreadPoolExecutor(int(sessions)) as pool:
        sandboxes = list(pool.map(lambda _: service.create(), range(int(sessions))))
        for task in tasks:
            for answer in pool.map(run, sandboxes, [task] * len(sandboxes)):
                expect(answer, "Done.")
        list(pool.map(service.delete, sandboxes))
    if peer == "DBOS":
        sys.modules["dbos"].DBOS.destroy()


if __name__ == "__main__":
    main(*sys.argv[1:])
