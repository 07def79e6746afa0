// The default ids hash the checkout's absolute path, so a build elsewhere would not match.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
