# The benchmark calls only libllama. The command-line helpers would double the time of the build.
set(LLAMA_BUILD_COMMON OFF)
