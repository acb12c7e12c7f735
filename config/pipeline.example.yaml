# A pipeline on the local Ollama. docs/pipelines.md goes through it.
#   ollama pull llama3.2
#   corral serve --config config/pipeline.example.yaml
#   OLLAMA_HOST=127.0.0.1:11435 ollama run answer "Why is the sky blue?"
pipelines:
  answer:
    timeout: 5m
    steps:
      - name: topic
        model: llama3.2
        prompt: "Name the topic of this question in at most three words: {{ input }}"
        options: {num_predict: 16}
      - name: notes              # with no such service running, the default stands in
        url: http://127.0.0.1:8000/find
        body: {q: "{{ steps.topic }}"}
        timeout: 2s
        retries: 1
        default: ""
      - name: reply
        model: llama3.2
        prompt: |-
          Topic: {{ steps.topic }}
          Notes: {{ steps.notes }}

          {{ input }}
